"""Import paths that pickles from release 0.1.0 name. The code is in `resilient_optim.live`."""
