"""What the paper's results are made of (Mi et al., 2020)."""

from fastgcil.engine.report.results import Results

# The mean accuracy over 20 phases of `longtail`.
TABLE1 = {"remix": 36.27, "remix-v1": 34.52, "remix-v2": 32.39, "mixup": 15.93, "er": 30.93}
FIGURE2_METHODS = ["finetune", "gem", "er", "cn", "remix", "full"]
FIGURE2_SCENARIOS = ["uniform", "task-varied", "longtail"]


def table1(results: Results) -> Results | None:
    return results.part(list(TABLE1), ["longtail"])


def figure2(results: Results) -> Results | None:
    return results.part(FIGURE2_METHODS, FIGURE2_SCENARIOS)
