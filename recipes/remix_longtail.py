"""ReMix on the long-tailed CIFAR-100 stream, with 5 seeds (Mi et al., 2020)."""

from fastgcil.engine.cli.main import recipe

if __name__ == "__main__":
    recipe(
        __doc__,
        methods=["remix"],
        scenarios=["longtail"],
    )
