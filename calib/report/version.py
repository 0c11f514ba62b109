"""What identifies a JSON report. Adding a field keeps the version; any other change raises it."""

FORMAT = "calib-report"
VERSION = 1
