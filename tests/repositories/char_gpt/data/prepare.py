from pathlib import Path

Path(__file__).with_name("train.bin").write_bytes(b"the herd grazes while the cards are busy. " * 200)
