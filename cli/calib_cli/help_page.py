"""`--help`: a command's flags in groups, those that most people need first, and examples."""

from fnmatch import fnmatchcase

import click

# A flag is in the first group that names it.
_GROUPS = {
    "Start here": "--data --stats --output --eval --target --report --examples",
    "What the model must reach (beside the default checks)": (
        "--max-drop --min-agreement --min-* --max-size --max-memory --max-kl --max-perp* --set-limit --baseline"
    ),
    "Images": "--preprocess --size --mean --std --bgr --resize",
    "Text": "--tokenizer --text-column --max-length --*-language",
    "Audio": "--sample-rate --window --hop",
    "Labels, tables and other data": "--labels --label-column --column --limit --skip-bad --input --state --loader",
    "A program, given after --, with {files}, or {file} and perhaps {out}": "--timeout",
    "The search": "--effort --aim --cache --optimize --exclude --method --range --plan --save-plan",
    "Number formats and files": (
        "--weights --activations --scheme --float-type --block-size --per-tensor --io --integer-only"
        " --standard-ops --file-names --export-encodings"
    ),
    "How outputs are judged": "--task --confidence --ignore-output --argm* --label-* --batches --layers --*metric*",
    "Where it will be served": "--profile --serve-* --portable",
    "The machine": "--threads --batch-size --provider --scheduler --custom-ops",
    "Other flags": "*",
}
# A list this short is read faster than its headings.
_FEW_FLAGS = 12
_EXAMPLES = {
    "run": (
        "calib run model.onnx --data samples/",
        "calib run model.onnx --data photos/ --preprocess imagenet --report report.html",
        "calib run hf://Xenova/all-MiniLM-L6-v2 --data sentences.txt",
        "calib run model.onnx --data samples/ --eval labelled/ --max-drop 1",
        "calib run models/ --data pages/ -o models-int8/ -- python ocr.py models/ {files}",
    ),
    "compare": ("calib compare model.onnx model.int8.onnx --data eval/ --report report.html",),
    "inspect": ("calib inspect model.onnx",),
    "profile": ("calib profile -o server.json",),
    "collect": ("calib collect model.onnx --data samples/ -o model.stats",),
    "merge": ("calib merge first.stats second.stats -o model.stats",),
    "quantize": ("calib quantize model.onnx --stats model.stats -o model.int8.onnx",),
}


def write_help(command: click.Command, ctx: click.Context, formatter: click.HelpFormatter) -> None:
    """All that follows a command's description."""
    if examples := _EXAMPLES.get(command.name or ""):
        with formatter.section("Examples" if len(examples) > 1 else "Example"):
            for example in examples:
                formatter.write(f"  {example}\n")
    options = (param for param in command.get_params(ctx) if isinstance(param, click.Option))
    rows = {option: row for option in options if (row := option.get_help_record(ctx))}
    for title, patterns in (_GROUPS if len(rows) > _FEW_FLAGS else {"Options": "*"}).items():
        group = [
            rows.pop(param)
            for pattern in patterns.split()
            for param in list(rows)
            if any(fnmatchcase(flag, pattern) for flag in param.opts)
        ]
        if group:
            with formatter.section(title):
                formatter.write_dl(group)
