description: A plain PyTorch image classifier on one GPU, with one fault planted in it
run: python train.py
environment: host
vars:
  SECONDS_TO_RUN: "30"
  DEVICE: cuda
  WIDTH: "768"
  BATCH: "128"
  WORKERS: "12"  # processes that decode JPEGs; 0 leaves that to the training loop
  LATENCY: "0"   # seconds that reading an image takes, as from a distant store
  LOG: nothing   # or loss, or timings
