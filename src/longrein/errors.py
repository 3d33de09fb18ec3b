"""The errors that Longrein raises on purpose. Each message names its cause."""


class LongreinError(Exception):
    """The base of every error below."""


class SettingsError(LongreinError, ValueError):
    """A setting, or something that a setting names, is wrong."""


class CallRefused(LongreinError, ValueError):
    """A simulator's call was refused whole. Nothing changed, and the episode can go on."""


class EpisodeLost(CallRefused):
    """The server no longer holds the episode: it restarted, or gave the simulator up."""


class TrainingFinished(LongreinError):
    """The run has stopped, so there are no more actions to give."""


class ConnectionFailed(LongreinError, ConnectionError):
    """The server cannot be reached, or would not let this client in."""


class StorageError(LongreinError):
    """A run folder, checkpoint or recording cannot be read or written."""


class SimulatorError(LongreinError):
    """A launched simulator or an in-process environment failed."""
