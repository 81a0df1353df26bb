load("//tools:python.bzl", "SITE")

py_library(
    name = "library",
    data = ["//:package"],
    imports = ["../../../" + SITE],  # Up to the root of the runfiles.
    visibility = ["//visibility:public"],
)
