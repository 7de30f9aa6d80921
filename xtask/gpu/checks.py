"""Runs the checks of one stage through the Python package: `python -m gpu.checks STAGE ...`.

A check yields a record for each thing that it tries. That has `right`, and figures to print.
"""

from __future__ import annotations

import sys
import traceback

from . import exchange, products, quantised, training
from .measure import start

STAGES = {
    "exchange": (exchange.dlpack, exchange.io_binding, exchange.backend),
    "quantised": (quantised.integer_product, quantised.decoding, quantised.int8_models),
    "training": (training.steps,),
    "cublaslt": (products.library,),
    "tiles": (products.sweep,),
}


def main() -> None:
    stage, bench = start(list(STAGES))
    status = 0
    for check in STAGES[stage]:
        try:
            for name, record in check(bench):
                bench.found(name, record)
        except Exception as error:  # The other checks may still work.
            traceback.print_exc()
            bench.found(check.__name__, {"right": False, "failure": repr(error)[:2000]})
            status = 1
    sys.exit(status)


if __name__ == "__main__":
    main()
