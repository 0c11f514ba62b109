"""What to try when a language model fails its gate."""

from collections.abc import Iterator

from calib.options import Options
from calib.report.forecast import limits_within_reach
from calib.report.invocation import beside
from calib.report.report import PLACEHOLDER, NextStep, Report
from calib.report.wording import samples_needed

_ACCURACY = {"kl", "kl in decoding", "perplexity rise", "same top token", "broken texts"}
_SMALLEST_BLOCK = 16


def advise_run(report: Report, options: Options, least_bits: int) -> Iterator[NextStep]:
    failed = {check.kind for check in report.failures}
    yield from _more_text(report, "--eval")
    if failed & _ACCURACY and least_bits == 4:
        text = "Give every weight 8 bits, which is nearly lossless, at about twice the size."
        yield NextStep(text, without=("--weights", "--max-size", "--block-size", "--plan"))
        if options.block_size != _SMALLEST_BLOCK and "size" not in failed:
            yield NextStep("Smaller blocks lose a quarter less, and decode more slowly.", ("--block-size", "16"))
    elif failed & _ACCURACY and options.block_size is None:
        yield NextStep("Blocks are more accurate, though slower on prompts.", ("--block-size", "32"))
    if "speed-up" in failed and least_bits == 8 and not failed & _ACCURACY:
        yield NextStep("Fewer bits decode faster.", ("--weights", "int4"))
    if failed and (flags := limits_within_reach(report, list(report.failures))):
        yield NextStep("These looser limits are within this model's reach.", flags)


def advise_compare(report: Report) -> Iterator[NextStep]:
    failed = {check.kind for check in report.failures}
    yield from _more_text(report, "--data")
    if "kl in decoding" in failed and "kl" not in failed:
        yield NextStep("It does worse in decoding than in a prompt, so look at how it handles its cache.")
    if failed & _ACCURACY:
        yield NextStep("Let calib quantize the float model.", ("-o", beside(report.comparison.quantized_model.path)))


def _more_text(report: Report, flag: str) -> Iterator[NextStep]:
    if needed := samples_needed(report):
        yield NextStep(f"Gate it on about {needed:,} passages.", (flag, PLACEHOLDER))
