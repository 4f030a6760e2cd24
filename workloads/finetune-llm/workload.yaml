description: Fine-tune a Hugging Face language model with LoRA, then evaluate it, answer prompts with it or merge it
run: |
  export TORCHINDUCTOR_CACHE_DIR="$CACHE_DIR/finetune-llm/compiled"
  export TRITON_CACHE_DIR="$CACHE_DIR/finetune-llm/kernels"
  if [ "$NUM_NODES" = 1 ] && [ "$GPUS_PER_NODE" -le 1 ]; then
    exec python train.py
  fi
  python prepare.py
  # SIGTERM allows 60 seconds to save; torchrun would allow only 30.
  export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=55
  # One node's download can take much longer than another's.
  exec torchrun --rdzv-conf timeout=7200 train.py
vars:                  # an empty value means "not set"
  TASK: train          # or evaluate, generate or merge
  MODEL: ""            # a name on the Hugging Face Hub, or a folder; the ADAPTER's, or else SmolLM2-135M-Instruct
  ADAPTER: ""          # the folder of an adapter to start from, such as job:ID/adapter
  DATA: demo           # demo; a JSON lines, CSV or Parquet file; a folder of them; or a data set's name on the Hub
  QUANTIZE: auto       # 4bit or none; auto takes 4 bits if 16 do not fit
  EPOCHS: "1"          # training ends after EPOCHS (or STEPS, if set) or MINUTES, whichever comes first
  STEPS: ""
  MINUTES: ""
  LR: "5e-4"           # the peak learning rate
  LORA_RANK: ""        # the ADAPTER's, or else 16
  LORA_ALPHA: ""       # the ADAPTER's, or else 32
  MAX_LENGTH: ""       # in tokens, to cut longer examples; they are otherwise kept whole
  BATCH_TOKENS: ""     # for each process and step; up to 8192, and fewer for little data
  SAMPLES: "3"         # held-out prompts to answer before and after
  MAX_NEW_TOKENS: "1024"  # of an answer, for TASK=generate
  SEED: "1"
  PRECISION: auto      # bf16, fp16 or fp32; auto suits the hardware, and on an H100 multiplies by 4-bit weights in 8 bits
  COMPILE: auto        # on GPUs: auto compiles once that shortens the run, 1 at once, and 0 never
  EXCHANGE: auto       # of gradients: fp32, bf16, accumulate, powersgd or local; auto suits the link
  EXCHANGE_STEPS: ""   # between exchanges, for accumulate and local
  PROFILE: "0"         # 1 writes a table of kernels for each process
  SAVE_MINUTES: "5"    # time between checkpoints
