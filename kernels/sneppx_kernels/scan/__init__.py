"""The linear recurrence h[t] = a[t] * h[t - 1] + b[t]."""
