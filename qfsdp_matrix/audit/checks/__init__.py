"""One module for each check. Its `judge` gives a verdict on what the ranks have written."""

from . import computes, intact, learns, quantized, ranks_agree, resumed, saved, sharded

CHECKS = {
    module.__name__.rpartition(".")[2]: module.judge
    for module in (sharded, quantized, intact, computes, ranks_agree, learns, saved, resumed)
}
