"""The Ray job that Lockstep's actors belong to."""

from ray.job_config import JobConfig


class IsolatedJob(JobConfig):
    """Ray would have workers import from our working directory, which may hold a checkpoint."""

    def _serialize(self) -> str:
        self._py_driver_sys_path.clear()
        return super()._serialize()
