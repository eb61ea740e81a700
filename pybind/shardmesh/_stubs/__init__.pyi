# The types of the extension `_core`, by subject.
