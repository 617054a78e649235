/* A row for each layer and a cell for each routed expert. All cells of one shade are one path, of a
 * stroke for each run of them, which takes a few bytes a cell. */
#include "base/numbers.h"
#include "report/page.h"
#include "report/text.h"

/* Shade 0 is for no picks. From the second on, each starts at twice the load of the one before. */
enum { SHADE_COUNT = 8, EVEN_SHADE = 4 };
static const char *const shade_starts[SHADE_COUNT] = {"unused", "&gt;0", "¼", "½",
                                                      "1",      "2",     "4", "8×"};

static int shade_of(const struct layer_load *layer, int64_t column, bool sorted) {
    int64_t picks = sorted ? layer->sorted_picks[column] : layer->experts[column].picks;
    if (!picks) return 0;
    int doublings = ilogb((double)(picks * layer->shape.experts) / (double)layer->picks);
    return (int)mk_max(1, mk_min(EVEN_SHADE + doublings, SHADE_COUNT - 1));
}

static void write_shade(FILE *stream, const struct load *load, int shade, bool sorted) {
    fprintf(stream, "<path class='shade%d' d='M0 .5", shade);
    int64_t pen_x = 0;
    int64_t pen_y = 0;
    for (int64_t y = 0; y < load->layer_count; y++) {
        const struct layer_load *layer = &load->layers[y];
        for (int64_t x = 0; x < layer->shape.experts; x++) {
            int64_t start = x;
            while (x < layer->shape.experts && shade_of(layer, x, sorted) == shade) x++;
            if (x == start) continue;
            fprintf(stream, "m%" PRId64 " %" PRId64 "h%" PRId64, start - pen_x, y - pen_y,
                    x - start);
            pen_x = x;
            pen_y = y;
        }
    }
    fputs("'/>\n", stream);
}

static int64_t tick_step(int64_t count, int64_t most_ticks) {
    int64_t step = 1;
    while (step * most_ticks < count) step *= 2;
    return step;
}

static void write_map(FILE *stream, const struct load *load, bool sorted) {
    enum { TALLEST_ROW = 24, USUAL_HEIGHT = 400, TALLEST_MAP = 1024, LABEL_HEIGHT = 20 };
    int64_t rows = load->layer_count;
    int64_t height =
        mk_min(TALLEST_MAP, rows * mk_min(TALLEST_ROW, mk_ceil_div(USUAL_HEIGHT, rows)));
    fprintf(stream,
            "<svg class='map' height='%" PRId64 "' role='img' "
            "aria-label='Load of each expert by layer. The table below sums up each layer.'>\n"
            "<svg class='cells' viewBox='0 0 %" PRId64 " %" PRId64
            "' preserveAspectRatio='none'>\n",
            height, load->most_experts, rows);
    for (int shade = 0; shade < SHADE_COUNT; shade++) write_shade(stream, load, shade, sorted);
    fputs("<rect class='cursor'/></svg>\n<rect class='frame' width='100%' height='100%'/>\n",
          stream);
    for (int64_t y = 0; y < rows; y += tick_step(rows, height / LABEL_HEIGHT))
        fprintf(stream, "<text class='y' x='-8' y='%.2f%%'>%" PRId64 "</text>\n",
                100 * ((double)y + 0.5) / (double)rows, load->layers[y].shape.index);
    for (int64_t x = 0; x < load->most_experts; x += tick_step(load->most_experts, 8))
        fprintf(stream, "<text class='x' x='%.2f%%' y='100%%' dy='18'>%" PRId64 "</text>\n",
                100 * ((double)x + 0.5) / (double)load->most_experts, x);
    fprintf(stream,
            "<text class='x title' x='50%%' y='100%%' dy='38'>%s</text>\n"
            "<text class='title' x='-40' y='-14'>Layer</text>\n</svg>",
            sorted ? "Experts, each layer’s busiest first" : "Expert id");
}

void write_map_by_id(FILE *stream, const struct page *page) {
    write_map(stream, &page->analysis->load, false);
}

void write_map_by_load(FILE *stream, const struct page *page) {
    write_map(stream, &page->analysis->load, true);
}

/* As JSON, for assets/heat_map.js. */
void write_picks(FILE *stream, const struct page *page) {
    const struct load *load = &page->analysis->load;
    fputc('[', stream);
    for (int64_t i = 0; i < load->layer_count; i++) {
        const struct layer_load *layer = &load->layers[i];
        fprintf(stream, "%s\n[%" PRId64 ",%" PRId64, i ? "," : "", layer->shape.index,
                layer->tokens);
        for (int64_t e = 0; e < layer->shape.experts; e++)
            fprintf(stream, ",%" PRId64, layer->experts[e].picks);
        fputc(']', stream);
    }
    fputc(']', stream);
}

void write_scale(FILE *stream, const struct page *page) {
    (void)page;
    for (int shade = 0; shade < SHADE_COUNT; shade++)
        fprintf(stream,
                "<li><svg aria-hidden='true'><line class='shade%d' x2='100%%' y1='6' y2='6'/>"
                "</svg>%s</li>",
                shade, shade_starts[shade]);
}
