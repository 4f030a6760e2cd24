"""The queue's journal and its rules, which hold on every backend. Nothing here reads a file or a clock."""
