"""Graph passes: rewrite a traced model, and say what that cost."""

from jaxops.passes._gamma import MakeBatchNormGammaPositive, make_batchnorm_gamma_positive
from jaxops.passes._pass import Pass, run_passes
from jaxops.passes._result import Change, GammaResult, OutputChangeError, Skip

__all__ = [
    "Change",
    "GammaResult",
    "MakeBatchNormGammaPositive",
    "OutputChangeError",
    "Pass",
    "Skip",
    "make_batchnorm_gamma_positive",
    "run_passes",
]
