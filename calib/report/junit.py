"""The report as JUnit XML, a test case for each check."""

from xml.etree import ElementTree

from calib.report import wording
from calib.report.figures import all_figures, headline
from calib.report.report import Report
from calib.report.sharing import without_data


def to_junit(report: Report) -> str:
    report = without_data(report)
    model = wording.printable(report.comparison.quantized_model.path)
    counts = {"tests": str(len(report.checks)), "failures": str(len(report.failures)), "errors": "0"}
    root = ElementTree.Element("testsuites", counts, name="calib")
    suite = ElementTree.SubElement(root, "testsuite", counts, name=model, skipped="0")
    properties = ElementTree.SubElement(suite, "properties")
    for figure in all_figures(report):
        label = wording.printable(figure.label)
        ElementTree.SubElement(properties, "property", name=label, value=f"{figure.value}: {figure.detail}")
    for check in (*report.failures, *(check for check in report.checks if check.passed)):
        case = ElementTree.SubElement(suite, "testcase", classname=model, name=wording.printable(check.name), time="0")
        detail = wording.printable(check.detail)
        if not check.passed:
            steps = [wording.printable(f"{step.text} {wording.command(report, step)}") for step in report.next_steps]
            message = f"{check.outcome}: {detail}" + (f"; {check.caveat}" if check.caveat else "")
            ElementTree.SubElement(case, "failure", message=message, type=check.kind).text = "\n".join(
                [message, *steps]
            )
        ElementTree.SubElement(case, "system-out").text = f"{detail}. {check.caveat or ''}".rstrip()
    said = [f"{wording.verdict(report)} {headline(report)}", *filter(None, [wording.doubt(report)])]
    lines = map(wording.printable, [*said, *wording.remarks(report)])
    ElementTree.SubElement(suite, "system-out").text = "\n".join(lines)
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, encoding="unicode")}\n'
