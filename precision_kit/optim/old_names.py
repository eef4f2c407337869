"""The private names that stored pickles hold, for objects that their owners build anew and throw away."""

import sys
import types


class _Discarded:
    pass


for _module, _name in (("gradients", "GradientState"), ("sums", "Fp32Sums")):
    _stand_in = types.ModuleType(f"precision_kit.optim.{_module}")
    setattr(_stand_in, _name, _Discarded)
    sys.modules[_stand_in.__name__] = _stand_in
