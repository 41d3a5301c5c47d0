"""What differs between two models, found without running them.

Each model is expanded to *steps* (`steps.py`), the steps are paired (`alignment.py`), and the pairs are
compared (`changes.py`).
"""
