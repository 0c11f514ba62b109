"""The names and versions of the files that calib stores.

Adding a field to a report keeps its version. Any other change raises it.
"""

REPORT_FORMAT, REPORT_VERSION = "calib-report", 1
PLAN_FORMAT = "calib-plan"  # its version is the plan's own revision
PROFILE_FORMAT, PROFILE_VERSION = "calib-profile", 1
STATISTICS_FORMAT, STATISTICS_VERSION = "calib-statistics", 1
