description: Fine-tune a Hugging Face language model with LoRA, on chats, prompts and completions, or plain text
run: |
  python prepare.py
  # SIGTERM allows 60 seconds to save; torchrun would allow only 30.
  export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=55
  export TORCHINDUCTOR_CACHE_DIR="$CACHE_DIR/finetune-llm/compiled"
  # One node's download can take much longer than another's.
  exec torchrun --rdzv-conf timeout=7200 train.py
# secrets: [HF_TOKEN]  # for a gated or private model
vars:                  # an empty value means "not set"
  MODEL: HuggingFaceTB/SmolLM2-135M-Instruct  # a name on the Hugging Face Hub, or a folder
  DATA: demo           # demo, or a JSON lines or CSV file, or a folder of them
  EPOCHS: "1"          # training ends after EPOCHS (or STEPS, if set) or MINUTES, whichever comes first
  STEPS: ""
  MINUTES: ""
  LR: "5e-4"           # the peak learning rate
  LORA_RANK: "16"
  LORA_ALPHA: "32"
  MAX_LENGTH: "1024"   # in tokens; longer examples are cut, and counted
  BATCH_TOKENS: ""     # for each process and step; up to 8192, and fewer for little data
  SAMPLES: "3"         # held-out prompts to answer before and after
  SEED: "1"
  PRECISION: auto      # bf16, fp16 or fp32; auto suits the hardware
  COMPILE: "1"         # 0 turns off torch.compile and CUDA graphs on GPUs
  EXCHANGE: auto       # of gradients: fp32, bf16, accumulate, powersgd or local; auto suits the link
  EXCHANGE_STEPS: ""   # between exchanges, for accumulate and local
  PROFILE: "0"         # 1 writes a table of kernels for each process
  SAVE_MINUTES: "5"    # time between checkpoints
