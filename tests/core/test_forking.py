import subprocess
import sys

SCRIPT = """
import multiprocessing
import heft_likelihoods


def compute_double(x):
    from heft_likelihoods.core.compilation import compile_function
    return float(compile_function(lambda x: 2 * x)(x))


def run_in_fork():
    with multiprocessing.get_context("fork").Pool(1) as pool:
        try:
            print(pool.apply_async(compute_double, [1.0]).get(timeout=120))
        except RuntimeError as error:
            print(error)


run_in_fork()
compute_double(3.0)
run_in_fork()
print(compute_double(2.0))
"""


def test_fork_fails_fast_only_after_jax_was_initialised():
    output = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True, check=True).stdout
    before_initialisation, after_initialisation, parent = output.splitlines()
    assert (before_initialisation, parent) == ("2.0", "4.0")
    assert 'Use the "spawn" start method' in after_initialisation
