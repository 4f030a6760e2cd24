"""What training needs whatever the model: processes, the step, gradient exchange, checkpoints and logs.

Start reading at run.py, then trainer.py.
"""
