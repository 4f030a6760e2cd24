description: Pre-train BERT, from tiny to Large, with LAMB on WikiText or a folder of text
run: |
  python corpus.py
  # SIGTERM allows 60 seconds to save; torchrun would allow only 30.
  export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=55
  exec torchrun train.py
vars:                 # an empty value means "not set"
  DATA: wikitext-2    # wikitext-2, wikitext-103, or a folder of text files
  DATA_MIRROR: ""     # a URL that serves the download under its own file name
  SIZE: auto          # debug, tiny, small, base or large; auto suits the hardware and the corpus
  STEPS: ""           # training ends after STEPS or MINUTES, whichever comes first
  MINUTES: ""
  PHASE2: "0.1"       # the last share of the run, with sequences of 512 tokens instead of 128
  BATCH: ""           # sequences for each process in phase 1; 64 from small upwards
  ACCUMULATE: "1"     # batches for each update
  LR: ""              # the peak learning rate
  VOCAB_SIZE: ""      # 8192, or 30528 from 50 MB of text
  SEED: "1"
  PRECISION: auto     # bf16, fp16 or fp32; auto suits the hardware
  COMPILE: auto       # on GPUs: auto compiles once that shortens the run, 1 at once, and 0 never
  EXCHANGE: auto      # of gradients: fp32, bf16, accumulate, powersgd or local; auto suits the link
  EXCHANGE_STEPS: ""  # between exchanges, for accumulate and local
  PROFILE: "0"        # 1 writes a table of kernels for each process
  SAVE_MINUTES: "10"  # time between checkpoints
