"""Figure 2 of Mi et al. (2020): six methods on three scenarios, with 5 seeds."""

from fastgcil.engine.cli.main import recipe

if __name__ == "__main__":
    recipe(
        __doc__,
        methods=["finetune", "gem", "er", "cn", "remix", "full"],
        scenarios=["uniform", "task-varied", "longtail"],
    )
