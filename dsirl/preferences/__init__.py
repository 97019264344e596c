"""Training neural reward models on preferences. The networks themselves are in `dsirl.networks`."""
