// One tile's work: the terms from `first` up to `last`, for the rows from `row` up to at most `end`.
struct fw_tile {
  i32 batch, part, row, end, column, first, last;
};

INLINE i32 fw_least(i32 a, i32 b) { return a < b ? a : b; }

struct fw_grid {
  u32 height, width, step;  // of a tile
  u32 down, across, band;   // tiles; neighbours take a band of rows column by column, and so share what they load
  u32 parts, steps;         // of the terms, and in each part
  i32 rows, terms;
};

INLINE auto fw_locate(const fw_grid& grid, u32 number) -> fw_tile {
  const u32 layer = number / (grid.down * grid.across), within = number - layer * grid.down * grid.across;
  const u32 top = within / (grid.band * grid.across) * grid.band, rest = within - top * grid.across;
  const u32 height = fw_least(grid.band, grid.down - top), part = layer % grid.parts, first = part * grid.steps * grid.step;
  const i32 last = grid.parts > 1 ? fw_least(first + grid.steps * grid.step, grid.terms) : grid.terms;
  return {(i32)(layer / grid.parts), (i32)part, (i32)((top + rest % height) * grid.height), grid.rows,
          (i32)(rest / height * grid.width), (i32)first, last};
}

// Whatever the ends hold, a bound lies in [0, length].
template <class Ends> INLINE i32 fw_bound(const Ends& ends, i32 group, i32 groups, i32 length) {
  const i32 start = group == 0 ? 0 : group > groups ? length : ends(group - 1);
  return start < 0 ? 0 : fw_least(start, length);
}

// Group g has the tiles from number start / height + g on, which are always enough. The rows that are left after
// the last group are one more, with no terms.
template <class Ends> INLINE auto fw_in_rows(const fw_grid& grid, fw_tile tile, const Ends& ends, i32 groups) -> fw_tile {
  const i32 slot = tile.row / grid.height;
  i32 group = 0;
  for (i32 beyond = groups + 1; beyond - group > 1;) {
    const i32 middle = (group + beyond) / 2;
    (fw_bound(ends, middle, groups, grid.rows) / (i32)grid.height + middle <= slot ? group : beyond) = middle;
  }
  const i32 start = fw_bound(ends, group, groups, grid.rows);
  tile.row = start + (slot - start / grid.height - group) * grid.height;
  tile.end = fw_bound(ends, group + 1, groups, grid.rows), tile.batch = fw_least(group, groups - 1);
  if (group == groups || tile.row >= tile.end) tile.last = 0;
  return tile;
}

template <class Ends> INLINE auto fw_in_terms(const fw_grid& grid, fw_tile tile, const Ends& ends, i32 groups) -> fw_tile {
  tile.first = fw_bound(ends, tile.batch, groups, grid.terms), tile.last = fw_bound(ends, tile.batch + 1, groups, grid.terms);
  return tile;
}
