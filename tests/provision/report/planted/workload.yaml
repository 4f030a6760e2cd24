description: Real data-parallel training of a small classifier, with one fault planted in it
run: RANK=$NODE_RANK WORLD_SIZE=$NUM_NODES python train.py
environment: host
vars:
  SECONDS_TO_RUN: "20"
  STEPS: "1000000"
  WIDTH: "512"
  BATCH: "2048"
  EXAMPLES: "0"    # the size of the training set; 0 is endless
  LR: "0.001"
  DECODE: "0"      # rounds of needless work for each batch that is loaded
  SLOW_RANK: "-1"  # this rank does each step's work four times
  TIMINGS: "1"     # 0 logs only the loss, like a script that has never heard of gpuherd
