"""Table 1 of Mi et al. (2020): the ablation of ReMix on the long-tailed stream, with 5 seeds."""

from fastgcil.engine.cli.main import recipe

if __name__ == "__main__":
    recipe(
        __doc__,
        methods=["remix", "remix-v1", "remix-v2", "mixup", "er"],
        scenarios=["longtail"],
    )
