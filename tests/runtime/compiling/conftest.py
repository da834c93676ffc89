"""`compiler`: a library whose compilations are counted."""

import weakref
from dataclasses import replace

import pytest

import onnx_aa as aa
from tests.oracles import run_onnxruntime
from tests.support import assert_matches, parse, require_compiler


class Compiler:
    def __init__(self, library):
        self.library, self.name, self.array = library, library.name, library.array
        self.code = []
        """A weak reference to the result of each compilation."""
        self.calls = 0
        real = library.backend.compiler

        def counting(code):
            def counted(arrays):
                self.calls += 1
                return code(arrays)

            self.code.append(weakref.ref(code))
            return counted

        def compile_flexibly(*arguments):
            code = real.compile_flexibly(*arguments)
            return code._replace(run=counting(code.run))

        counted = replace(
            real,
            compile=lambda *arguments: counting(real.compile(*arguments)),
            compile_flexibly=compile_flexibly,
        )
        self.backend = replace(library.backend, compiler=counted)

    @property
    def count(self):
        return len(self.code)

    def session(self, text, **options):
        return aa.Session(parse(text), self.backend, compile=True, **options)

    def check(self, session, text, **feeds):
        """Run on the library's arrays, and compare with onnxruntime."""
        results = session.run(None, {name: self.array(feed) for name, feed in feeds.items()})
        assert_matches(results, run_onnxruntime(parse(text), feeds))


@pytest.fixture
def compiler(library):
    require_compiler(library)
    return Compiler(library)
