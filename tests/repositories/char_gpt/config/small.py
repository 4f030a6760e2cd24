width = 32
block = 16
