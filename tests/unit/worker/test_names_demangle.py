import pytest
from hypothesis import given, settings, strategies

from ebpfprof.worker.symbolize.demangle import MAX_NAME, function_name


@pytest.mark.parametrize(
    ("symbol", "name"),
    [
        ("memcpy@@GLIBC_2.14", "memcpy"),
        ("__GI___libc_free", "__libc_free"),
        ("parse.constprop.0.isra.0.cold", "parse"),
        ("parse.lto_priv.0", "parse"),
        ("parse.llvm.1234567", "parse"),
        ("main._omp_fn.0", "main._omp_fn.0"),
        ("main.main.func1.2", "main.main.func1.2"),
        ("_Z3fooi.part.0", "foo"),
        ("_Z3fooi._omp_fn.1", "foo._omp_fn.1"),
        ("_Z1fN1A1BE", "f"),
        ("_Z3maxIiET_S0_S0_", "max<int>"),
        ("_Z1fIiEPFvcET_", "f<int>"),
        ("_ZL6hiddenv", "hidden"),
        ("_Z4nameB5cxx11v", "name"),
        ("_Znwm@@GLIBCXX_3.4", "operator new"),
        ("_ZlsRSoRK1A", "operator<<"),
        ("_ZNK1AclEi", "A::operator()"),
        ("_ZN12_GLOBAL__N_14WorkEv", "(anonymous namespace)::Work"),
        ("_ZThn8_N1A1fEv", "non-virtual thunk to A::f"),
        ("_ZZ1fIiEvT_EN5Local1gEv", "f<int>::Local::g"),
        ("_ZZ4mainENKUliE_clEi", "main::'lambda'(int)::operator()"),
        ("_Zgarbage", "_Zgarbage"),
        ("camlM__f_12", "M.f"),
        ("camlM.f_12", "M.f"),
        ("camlM$f_12", "M.f"),
        ("camlM.step_2_12", "M.step_2"),
        ("camlM__two__words_12", "M.two__words"),
        ("camlStdlib__List__map_457", "Stdlib.List.map"),
        ("camlStdlib__List.map_457", "Stdlib.List.map"),
        ("camlStdlib__List$fast_sort_9", "Stdlib.List.fast_sort"),
        ("camlStdlib__Set__Make_184", "Stdlib.Set.Make"),
        ("camlStdlib__$40_197", "Stdlib.@"),
        ("camlM__let$2a_12", "M.let*"),
        ("camlM$let$$2a_12", "M.let*"),
        ("caml_call_gc", "caml_call_gc"),
        ("caml_system__code_begin", "caml_system__code_begin"),
    ],
)
def test_names(symbol, name):
    assert function_name(symbol) == name


@settings(max_examples=300, deadline=None, database=None, derandomize=True)
@given(
    strategies.sampled_from(["", "_Z", "_ZN", "_ZZ", "_R", "caml", "camlM", "@"]),
    strategies.text("_$.@EINZSB0179aduh\0é", max_size=30),
    strategies.sampled_from(["", "17h0123456789abcdefE", "x" * 10_000]),
)
def test_any_symbol_gives_bounded_text(prefix, middle, end):
    name = function_name(prefix + middle + end)
    assert len(name.encode().decode()) <= MAX_NAME
    assert name or not prefix + middle + end
