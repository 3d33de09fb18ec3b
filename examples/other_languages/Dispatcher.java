// A simulator in Java (17, no libraries) that learns to send each job to the machine with the
// shorter wait. Start `longrein train`, then `java Dispatcher.java`.

import java.io.IOException;
import java.net.URI;
import java.net.http.*;
import java.util.*;
import java.util.regex.*;

public class Dispatcher {
    static final Map<String, Object> SPACES = Map.of(
        "observation_space", Map.of("type", "box", "shape", List.of(2)),
        "action_space", Map.of("type", "discrete", "n", 2));

    static void workAShift(Session session) throws IOException, InterruptedException {
        Object episode = session.ask(Map.of("call", "start_episode")).get("episode");
        for (int job = 0; job < 10; job++) {
            List<Double> waits = List.of(10 * Math.random(), 10 * Math.random());
            var result = session.ask(
                Map.of("call", "get_action", "episode", episode, "observation", waits));
            int machine = ((Number) result.get("action")).intValue();
            double saved = waits.get(1 - machine) - waits.get(machine);
            session.tell(Map.of("call", "log_returns", "episode", episode, "reward", saved));
            session.tell(Map.of("call", "log_metric", "episode", episode,
                "name", "chose_shorter", "value", saved >= 0 ? 1 : 0));
        }
        session.ask(Map.of("call", "end_episode", "episode", episode));
    }

    public static void main(String[] arguments) throws IOException, InterruptedException {
        while (true) {
            try {
                Session session = new Session(SPACES);
                while (true) workAShift(session);
            } catch (Refusal refusal) {
                if (refusal.code.equals("finished")) break;
                if (!refusal.code.equals("unknown_session")) throw refusal;
                System.out.println("The server lost this session, so a new one begins.");
            }
        }
        System.out.println("Training has finished.");
    }
}

class Refusal extends RuntimeException {
    final String code;

    Refusal(Map<?, ?> error) {
        super(error.get("code") + ": " + error.get("message"));
        code = (String) error.get("code");
    }
}

class Session {
    static final String ADDRESS =
        System.getenv().getOrDefault("LONGREIN_ADDRESS", "http://127.0.0.1:9900").strip();
    static final String TOKEN = System.getenv().getOrDefault("LONGREIN_TOKEN", "").strip();
    static final long PATIENCE_MS = 60_000;
    static final HttpClient HTTP =
        HttpClient.newBuilder().version(HttpClient.Version.HTTP_1_1).build();

    private final Object id;
    private final List<Object> waiting = new ArrayList<>();
    private long seq = 0;

    Session(Map<String, Object> spaces) throws IOException, InterruptedException {
        var hello = new HashMap<>(spaces);
        hello.putAll(Map.of("type", "hello", "version", 1, "name", "java"));
        id = post(hello).get("session");
    }

    /** A call that returns nothing can wait for the next request, so a step is one round trip. */
    void tell(Map<String, ?> call) {
        waiting.add(call);
    }

    Map<?, ?> ask(Map<String, ?> call) throws IOException, InterruptedException {
        waiting.add(call);
        var calls = List.copyOf(waiting);
        waiting.clear();
        var reply = post(Map.of("type", "request", "session", id, "seq", ++seq, "calls", calls));
        return (Map<?, ?>) ((List<?>) reply.get("results")).get(calls.size() - 1);
    }

    private static Map<?, ?> post(Map<String, ?> message) throws IOException, InterruptedException {
        var request = HttpRequest.newBuilder(URI.create(ADDRESS).resolve("/v1"))
            .POST(HttpRequest.BodyPublishers.ofString(Json.write(message)));
        if (!TOKEN.isEmpty()) request.header("Authorization", "Bearer " + TOKEN);
        var answer = (Map<?, ?>) Json.read(send(request.build()));
        if (answer.get("type").equals("error")) throw new Refusal(answer);
        if (answer.get("errors") instanceof List<?> all) throw new Refusal((Map<?, ?>) all.get(0));
        return answer;
    }

    /** The server answers a repeated request with its first reply, so sending again is safe. */
    private static String send(HttpRequest request) throws IOException, InterruptedException {
        for (long pause = 20, waited = 0; ; waited += pause, pause = Math.min(2 * pause, 1000)) {
            try {
                return HTTP.send(request, HttpResponse.BodyHandlers.ofString()).body();
            } catch (IOException error) {
                if (waited > PATIENCE_MS) throw new IOException("no answer from " + ADDRESS, error);
                Thread.sleep(pause);
            }
        }
    }
}

/** Java has no JSON of its own. If your model has Jackson or Gson, use that instead. */
class Json {
    private static final Pattern TOKEN =
        Pattern.compile("\"(?:[^\"\\\\]++|\\\\.)*+\"|[\\[\\]{}]|[^\\s,:\\[\\]{}]+");
    private static final Pattern ESCAPE = Pattern.compile("\\\\(u.{4}|.)");
    private static final Pattern UNSAFE = Pattern.compile("[\"\\\\\\x00-\\x1f]");

    static String write(Object value) {
        if (value instanceof Map<?, ?> map) {
            var items = new StringJoiner(",", "{", "}");
            map.forEach((key, item) -> items.add(write(key.toString()) + ":" + write(item)));
            return items.toString();
        }
        if (value instanceof List<?> list) {
            return "[" + String.join(",", list.stream().map(Json::write).toList()) + "]";
        }
        if (value instanceof String text) {
            return '"' + UNSAFE.matcher(text).replaceAll(
                found -> String.format("\\\\u%04x", (int) found.group().charAt(0))) + '"';
        }
        return String.valueOf(value);
    }

    /** Maps, lists, strings, doubles, booleans and nulls. */
    static Object read(String text) {
        var tokens = TOKEN.matcher(text).results().map(MatchResult::group).toList();
        return next(new ArrayDeque<>(tokens));
    }

    private static Object next(Deque<String> tokens) {
        String token = tokens.pop();
        if (token.equals("{")) {
            var map = new LinkedHashMap<Object, Object>();
            while (!tokens.peek().equals("}")) map.put(next(tokens), next(tokens));
            tokens.pop();
            return map;
        }
        if (token.equals("[")) {
            var list = new ArrayList<Object>();
            while (!tokens.peek().equals("]")) list.add(next(tokens));
            tokens.pop();
            return list;
        }
        if (token.startsWith("\"")) {
            return ESCAPE.matcher(token.substring(1, token.length() - 1))
                .replaceAll(found -> Matcher.quoteReplacement(unescape(found.group(1))));
        }
        if (token.equals("true") || token.equals("false")) return Boolean.valueOf(token);
        return token.equals("null") ? null : Double.valueOf(token);
    }

    private static String unescape(String code) {
        if (code.length() > 1) return Character.toString(Integer.parseInt(code.substring(1), 16));
        return code.equals("/") ? code : ("\\" + code).translateEscapes();
    }
}
