"""The paper's methods, one a file."""

from fastgcil.engine.errors import require_choice
from fastgcil.engine.methods.base import Method
from fastgcil.engine.methods.cn import CN
from fastgcil.engine.methods.er import ER
from fastgcil.engine.methods.finetune import Finetune
from fastgcil.engine.methods.full import Full
from fastgcil.engine.methods.gem import GEM
from fastgcil.engine.methods.mixup import MixupOnly
from fastgcil.engine.methods.remix import ReMix
from fastgcil.engine.methods.remix_v1 import ReMixV1
from fastgcil.engine.methods.remix_v2 import ReMixV2

METHODS = {
    method.name: method
    for method in (
        Finetune(),
        ER(),
        ReMix(),
        ReMixV1(),
        ReMixV2(),
        MixupOnly(),
        CN(),
        GEM(),
        Full(),
    )
}


def as_method(method: str | Method) -> Method:
    if isinstance(method, Method):
        return method
    require_choice("method", method, METHODS)
    return METHODS[method]
