"""Speed and memory benchmarks. `runner.run_benchmarks` calls `measure_section` of each section module."""
