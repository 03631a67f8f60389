"""Rows of the speed table that are timed within one process, with a new cosmology on every call."""

import camb
import numpy as np
import pyccl
from n5k import Challenge
from timing import (
    DATA,
    Reference,
    Row,
    create_workspace,
    get_likelihood_options,
    load_example,
    measure_median_ms,
    measure_seconds,
    measure_startup,
)

from heft_likelihoods import load_emulator, load_likelihood
from heft_likelihoods.data.dataset import Dataset
from heft_likelihoods.plugins.run_likelihood import RunLikelihood


def compute_pyccl_spectra(data: Dataset, step):
    """Compute the spectra with pyccl at the effective ell: linear bias, Eisenstein-Hu + halofit, spline integration."""
    cosmology = pyccl.Cosmology(
        Omega_c=0.26 + 1e-5 * step, Omega_b=0.049, h=0.674, sigma8=0.81, n_s=0.965, transfer_function="eisenstein_hu"
    )
    tracers = {}
    for name, tracer in data.tracers.items():
        if tracer.kind == "cmb_lensing":
            tracers[name] = pyccl.CMBLensingTracer(cosmology, z_source=1090)
            continue
        dndz, ones = (tracer.z, tracer.nz), np.ones_like(tracer.z)
        if tracer.kind == "shear":
            tracers[name] = pyccl.WeakLensingTracer(cosmology, dndz=dndz, ia_bias=(tracer.z, ones))
        else:
            tracers[name] = pyccl.NumberCountsTracer(cosmology, has_rsd=False, dndz=dndz, bias=(tracer.z, 2 * ones))
    return [
        pyccl.angular_cl(
            cosmology, *map(tracers.get, spectrum.tracers), spectrum.ell, limber_integration_method="spline"
        )
        for spectrum in data.spectra
    ]


def build_lsst_config(year, prior_directory=None):
    """Build LSST 3×2pt without scale cuts. With `prior_directory`, marginalise 40 n(z) amplitudes per bin."""
    info = load_example("lsst_y1_3x2pt", extrapolate=True, marginalise={})
    options = get_likelihood_options(info)
    tracers = options["data"]["survey"]["tracers"]
    if year == 10:
        tracers["lens"] |= {"nz": {"smail": {"z0": 0.28, "alpha": 0.90}, "zmax": 3.5}, "per_arcmin2": 48}
        tracers["src"] |= {"nz": {"smail": {"z0": 0.11, "alpha": 0.68}, "zmax": 3.5}, "per_arcmin2": 27}
        tracers["lens"]["bins"]["count"] = 10
    for tracer in tracers.values():
        tracer["samples"] = 40
    if prior_directory:
        (data,) = load_likelihood(info).data.values()
        for name, tracer in data.tracers.items():
            np.savetxt(prior_directory / name, (0.02 * tracer.nz + 1e-3 * tracer.nz.max()) ** 2)
            options["marginalise"][f"nz_{name}"] = {"cov": str(prior_directory / name)}
    return info


def vary_cosmology(run: RunLikelihood, function):
    """Wrap `function` to evaluate the run's reference point with a different cosmology at each step."""
    varied_name = "omch2" if "omch2" in run.names else "omegam"
    return lambda step: function(run.reference | {varied_name: run.reference[varied_name] + 1e-7 * (step % 10_000)})


def time_likelihood(title, info, *, max_ms=None, min_speedup=100, max_gradient_ratio=None, max_compile_seconds=None):
    """Yield the timing rows of one run. The keyword arguments are their targets."""
    with create_workspace():
        run = load_likelihood(info)
        (data,) = run.data.values()
        compile_seconds = measure_seconds(lambda: run.loglike({}))
        loglike_ms, cobaya_ms, gradient_ms, pyccl_ms = measure_median_ms(
            *(vary_cosmology(run, function) for function in (run.loglike, run.model.loglike, run.value_and_grad)),
            lambda step: compute_pyccl_spectra(data, step % 10_000),
        )
    title = f"{title}, {len(data.values)} band powers"
    yield Row(f"**{title}**: `loglike`", loglike_ms, "ms", max_ms, reference=Reference("pyccl", pyccl_ms))
    yield Row(
        "Cobaya's `model.loglike`", cobaya_ms, "ms", reference=Reference("pyccl", pyccl_ms), min_speedup=min_speedup
    )
    yield Row("`value_and_grad`, over `loglike`", gradient_ms / loglike_ms, "×", max_gradient_ratio)
    yield Row("Compiling `loglike`", compile_seconds, "s", max_compile_seconds)


def time_startup(info, max_seconds=None, max_gigabytes=None):
    startup = measure_startup(info)
    yield Row("First start, to the first value", startup.cold_seconds, "s", max_seconds)
    yield Row("Second start", startup.warm_seconds, "s", 3)
    yield Row("Memory", startup.gigabytes, "GB", max_gigabytes)


def time_real_data():
    yield from time_likelihood("DESI LRG × Planck", load_example("desi_lrg_planck"), max_ms=0.5)
    yield from time_startup(load_example("desi_lrg_planck"), max_seconds=10, max_gigabytes=1)
    yield from time_likelihood("DES-Y1 shear, 160 n(z) amplitudes", load_example("desy1_shear_analytic"))
    yield from time_startup(load_example("desy1_shear_analytic"))


def time_forecasts():
    with create_workspace() as directory:
        info = build_lsst_config(1, directory)
        yield from time_likelihood(
            "LSST-Y1 3×2pt, 400 n(z) amplitudes",
            info,
            max_ms=1.5,
            min_speedup=200,
            max_gradient_ratio=5,
            max_compile_seconds=10,
        )
        runs = [load_likelihood(config) for config in (info, build_lsst_config(1))]
        marginalised_ms, fixed_ms = measure_median_ms(
            *(vary_cosmology(run, run.loglike) for run in runs), min_seconds=3
        )
        yield Row("`loglike`, over that without n(z) amplitudes", marginalised_ms / fixed_ms, "×", 1.1)
        yield from time_startup(info)
        yield from time_likelihood("LSST-Y10 3×2pt, 600 n(z) amplitudes", build_lsst_config(10, directory))


def time_projections():
    for title, name, max_ms in (
        ("DESI", "desi_lrg_planck", None),
        ("LSST-Y1", "lsst_y1_3x2pt", 15),
        ("SKA2", "ska2_fnl", None),
    ):
        fiducial = get_likelihood_options(load_example(name)).get("fiducial", {"omch2": 0.12})
        runs = [
            load_likelihood(load_example(name, projection=projection, fiducial=fiducial))
            for projection in ("limber", "debiased", "exact")
        ]
        limber_ms, debiased_ms, exact_ms = measure_median_ms(
            *(vary_cosmology(run, run.loglike) for run in runs), min_seconds=2
        )
        yield Row(f"**{title}**, `projection: exact`", exact_ms, "ms", max_ms)
        yield Row("`debiased`, over `limber`", debiased_ms / limber_ms, "×", 1.2)
    challenge = Challenge(DATA / "n5k")
    compute_heft_spectra, compute_fkem_spectra = challenge.build_heft_function(), challenge.build_fkem_function()
    times = measure_median_ms(lambda _: compute_heft_spectra(), lambda _: compute_fkem_spectra())
    yield Row(
        "**N5K**, 120 exact spectra", times[0], "ms", reference=Reference("pyccl's FKEM", times[1]), min_speedup=20
    )


def time_emulator():
    model, z, k = load_emulator(), np.linspace(0, 3, 30), np.geomspace(1e-3, 0.95, 200)
    fixed_params = {"H0": 67.4, "ombh2": 0.0224, "As": 2.1e-9, "ns": 0.965, "mnu": 0.06}

    def compute_camb_spectrum(step):
        settings = camb.set_params(omch2=0.12 + 1e-7 * step, redshifts=z[::-1], kmax=2, WantCls=False, **fixed_params)
        return camb.get_matter_power_interpolator(settings, zs=z).P(z, k)

    heft_ms, camb_ms = measure_median_ms(
        lambda step: model.basis_spectra(fixed_params | {"omch2": 0.12 + 1e-7 * step}, z, k), compute_camb_spectrum
    )
    yield Row(
        "**`basis_spectra`**, 15 at 30 z and 200 k",
        heft_ms,
        "ms",
        reference=Reference("CAMB + HMcode, P_mm alone", camb_ms),
        min_speedup=2,
    )
