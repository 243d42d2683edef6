"""Studies: grids of trials. A trial is one training run with its evaluations.

`orchestration.study` is the entry point, and docs/studies.md describes the study file.
"""
