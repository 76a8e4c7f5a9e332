"""Gives any model fixed sizes: a decoder by --max-length, and another by the options alone."""

from dataclasses import replace

from rknn_legalize.decoders.decoder import Decoder
from rknn_legalize.decoders.finding import free_axes, with_its_cache
from rknn_legalize.decoders.fixing import with_fixed_cache
from rknn_legalize.decoders.offsets import with_rows_as_outputs
from rknn_legalize.errors import UsageError
from rknn_legalize.formats import interface
from rknn_legalize.formats.files import Source
from rknn_legalize.options import Options
from rknn_legalize.verify.runtime import Runtime


def _refuse_growing_cache(source: Source, options: Options) -> None:
    """Unless the options give the cache one length, or cut it away."""
    if options.inputs or options.outputs or not any(map(free_axes, source.model.graph.input)):
        return
    wiring = with_its_cache(source)
    for cache in wiring.caches if wiring else ():
        assert wiring
        symbol = wiring.inputs[cache.input].type.tensor_type.shape.dim[cache.axis].dim_param
        if cache.input in options.states or {cache.input, symbol}.isdisjoint(options.input_shapes):
            raise UsageError(
                f'this is a decoder, whose cache "{cache.input}" grows: give --max-length N, '
                "the most positions that it must hold"
            )


def with_fixed_sizes(
    source: Source, options: Options, runtime: Runtime, notes: list[str]
) -> tuple[Source, Decoder | None, list[str]]:
    """And the inputs whose sizes were symbolic. It may change `source`."""
    if not options.max_length:
        _refuse_growing_cache(source, options)
        return source, None, interface.apply_options(source, options, runtime.evaluate, notes)
    declared = {value.name: value for value in source.model.graph.input}
    symbolic = [name for name, value in declared.items() if free_axes(value)]
    if options.outputs:
        interface.cut(source, {}, options.outputs)
    if not (wiring := with_its_cache(source)):
        interface.apply_options(source, replace(options, outputs=()), runtime.evaluate, notes)
        return *with_rows_as_outputs(source, options.max_length, runtime.evaluate), symbolic
    gone = declared.keys() - wiring.inputs.keys()  # with the other branch of a merged file
    shapes, values = (
        {name: value for name, value in each.items() if name not in gone}
        for each in (options.input_shapes, options.fixed_inputs)
    )
    options = replace(options, input_shapes=shapes, fixed_inputs=values)
    return *with_fixed_cache(wiring, options, runtime, notes), symbolic
