"""The machine that a plan is made for."""

from dataclasses import replace

from calib.errors import InputError
from calib.options import Options
from calib.profile.file import load_profile
from calib.targets.table import TARGETS, target_named


class Server:
    def __init__(self, options: Options) -> None:
        self.profile, self.target = load_profile(options.profile), TARGETS[options.target]
        if options.profile is not None:
            self._check_fits(options.profile)
            self.target = replace(self.target, aims_at_speed=True)
        self.full_range = self.target.is_native and not (self.profile.saturates or options.portable)
        self.target = target_named(options.target, has_vnni=True) if self.full_range else self.target
        self.rates = self.profile.rates(options.serve_threads).in_batches(options.serve_batch)
        """For one sample."""
        self.notes = self.profile.notes_for(options.serve_threads) if self.target.aims_at_speed else []

    @property
    def named(self) -> list[str]:
        """For a job that has no report to name the profile in."""
        return [f"It was planned with the profile {self.profile.name}."] * self.target.aims_at_speed

    def _check_fits(self, given: str) -> None:
        wanted, found = self.target.architecture, self.profile.architecture
        if wanted is None:
            cause = f"a CPU's profile says nothing of the target {self.target.name}"
            raise InputError("--profile", cause, "Leave it out.")
        if wanted != found:
            fixes = (f"Add --target {one.name}." for one in TARGETS.values() if one.architecture == found)
            cause = f"it is of a CPU that is {found}, and the target {self.target.name} is {wanted}"
            raise InputError(given, cause, next(fixes, "Leave out --profile."))
