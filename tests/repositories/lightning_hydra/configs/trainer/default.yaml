_target_: lightning.pytorch.trainer.Trainer
default_root_dir: ${hydra:runtime.output_dir}
accelerator: cpu
devices: 1
max_epochs: 10
enable_progress_bar: false
