"""Submit, follow, resume and cancel jobs."""
