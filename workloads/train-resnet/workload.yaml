description: Train a ResNet on Fashion-MNIST, Imagenette or an ImageNet-style folder
run: |
  python dataset.py
  # SIGTERM allows 60 seconds to save; torchrun would allow only 30.
  export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=55
  exec torchrun train.py
vars:                  # an empty value means "not set"
  DATA: fashion-mnist  # fashion-mnist, imagenette, or a folder with a folder of images for each class
  DATA_MIRROR: ""      # a URL that serves the downloads under their own file names
  SIZE: auto           # debug, tiny, resnet18 or resnet50; auto suits the hardware and the data
  STEPS: ""            # training ends after STEPS or MINUTES, whichever comes first
  MINUTES: ""
  IMAGE_SIZE: ""       # the side of a crop from an image file; 224 from resnet18 upwards
  BATCH: ""            # images for each process; 256 from resnet18 upwards
  ACCUMULATE: "1"      # batches for each update
  LR: ""               # the peak learning rate; 0.1 for each 256 images of an update, and at least 0.1
  WORKERS: ""          # processes that load images for each GPU; the spare cores
  SEED: "1"
  PRECISION: auto      # bf16, fp16 or fp32; auto suits the hardware
  COMPILE: auto        # on GPUs: auto compiles once that shortens the run, 1 at once, and 0 never
  EXCHANGE: auto       # of gradients: fp32, bf16, accumulate, powersgd or local; auto suits the link
  EXCHANGE_STEPS: ""   # between exchanges, for accumulate and local
  PROFILE: "0"         # 1 writes a table of kernels for each process
  SAVE_MINUTES: "10"   # time between checkpoints
