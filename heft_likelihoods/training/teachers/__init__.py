"""Sources of the spectra that emulators are trained on."""
