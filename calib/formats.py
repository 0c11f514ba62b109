"""The names and versions of the files that calib stores.

Adding a field to a report keeps its version. Any other change raises it.
"""

REPORT_FORMAT, REPORT_VERSION = "calib-report", 1
PLAN_FORMAT, PLAN_VERSION = "calib-plan", 1
STATISTICS_FORMAT, STATISTICS_VERSION = "calib-statistics", 1
