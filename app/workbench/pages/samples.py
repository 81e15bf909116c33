"""The Nsight charts on recorded counters, for a machine that has none of its own."""

import streamlit as st

from kernelgrove.app.workbench.parts.profile import show_samples


def page() -> None:
    st.title("Nsight charts of recorded kernels")
    show_samples()
