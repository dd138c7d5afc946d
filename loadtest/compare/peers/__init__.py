"""The engines that `compare text` races against, which the user builds or installs."""
