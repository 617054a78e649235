"""The releases of transformers that the plug-in works with. Importing this refuses an older one."""

import transformers
from packaging.version import Version

OLDEST, NEWEST_TESTED = (5, 17), (5, 27)
INSTALLED = Version(transformers.__version__).release[:2]

if INSTALLED < OLDEST:
    raise ImportError(
        f"moekit's plug-in needs transformers {OLDEST[0]}.{OLDEST[1]} or later, and this is "
        f"{transformers.__version__}: run 'pip install --upgrade transformers'"
    )
