description: Train a Transformer translator (English to German by default) and score it with sacreBLEU
run: |
  python prepare.py
  # SIGTERM allows 60 seconds to save; torchrun would allow only 30.
  export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=55
  # Keep freed tensors' memory: faulting it in again slows every step on a CPU.
  export MALLOC_MMAP_THRESHOLD_=268435456 MALLOC_TRIM_THRESHOLD_=1073741824
  export TORCHINDUCTOR_CACHE_DIR="$CACHE_DIR/train-nmt/compiled"
  # One node's download can take much longer than another's.
  exec torchrun --rdzv-conf timeout=7200 train.py
vars:                 # an empty value means "not set"
  DATA: multi30k      # multi30k, wmt16, or a folder of train, val and test files
  DATA_MIRROR: ""     # a URL that serves the downloads under their own file names
  SOURCE_LANG: en     # the files' extensions
  TARGET_LANG: de
  SIZE: auto          # debug, tiny, small, small-rdrop or base; auto suits the hardware and the corpus
  MINUTES: ""         # training ends after MINUTES or STEPS, whichever comes first
  SEED: "1"
  BEAM: "4"
  PRECISION: auto     # bf16, fp16 or fp32; auto suits the hardware
  COMPILE: auto       # on GPUs: auto compiles once that shortens the run, 1 at once, and 0 never
  EXCHANGE: auto      # of gradients: fp32, bf16, accumulate, powersgd or local; auto suits the link
  EXCHANGE_STEPS: ""  # between exchanges, for accumulate and local
  PROFILE: "0"        # 1 writes a table of kernels for each process
  SAVE_MINUTES: "2"   # time between checkpoints
  # These come from SIZE unless they are set.
  STEPS: ""
  WARMUP_STEPS: ""
  EVAL_STEPS: ""      # steps between validations
  LR: ""              # the peak learning rate
  DROPOUT: ""
  RDROP: ""           # the weight of R-Drop, which trains on each batch twice and makes the two agree
  BATCH_TOKENS: ""    # for each process and step
  MAX_LENGTH: ""      # in pieces; at most 1% of the training pairs may be longer, and are left out
  VOCAB_SIZE: ""
