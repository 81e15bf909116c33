"""The workbench: a Streamlit app over the store."""
