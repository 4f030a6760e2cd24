"""What training needs whatever the model: processes, the step, gradient exchange, checkpoints and logs.

Each training workload holds a copy, so that its folder stands alone. In gpuherd's repository, edit
workloads/harness and run scripts/copy-harness. Start reading at run.py, then trainer.py.
"""
