from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CppExtension

setup(
    name="fastact",
    version="1",
    packages=["fastact"],
    install_requires=["numpy", "torch==2.13.0"],
    ext_modules=[CppExtension("fastact._C", ["csrc/target.cpp"])],
    cmdclass={"build_ext": BuildExtension},
)
