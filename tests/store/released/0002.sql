BEGIN TRANSACTION;
CREATE TABLE alembic_version (
	version_num VARCHAR(32) NOT NULL, 
	CONSTRAINT alembic_version_pkc PRIMARY KEY (version_num)
);
INSERT INTO "alembic_version" VALUES('0002');
CREATE TABLE digests (
	run_id TEXT NOT NULL, 
	level INTEGER NOT NULL, 
	kind TEXT NOT NULL, 
	content BLOB NOT NULL, 
	CONSTRAINT pk_digests PRIMARY KEY (run_id, level, kind), 
	CONSTRAINT fk_digests_run_id FOREIGN KEY(run_id) REFERENCES runs (id)
);
INSERT INTO "digests" VALUES('20261225-204735-1473e1',0,'samples-1',X'89A86F7574636F6D657384A26F6B01A963616E63656C6C656400A66572726F727381A8687474705F34323901A86578616D706C657381A8687474705F343239A9736C6F7720646F776EA67761726D757084A26F6B00A963616E63656C6C656400A66572726F727380A86578616D706C657380AE66696E6973685F726561736F6E7381A66C656E67746801AD746F6B656E5F736F757263657391A57573616765A46761707392C4080000000000000000C4080200000000000000A86F726967696E5F73CB3FC3448783ED5FEAA874696D656C696E6587A773746172746564C4080000000000000040A9737563636565646564C408000000000000F03FA66661696C6564C408000000000000F03FAC696E7075745F746F6B656E73C4080000000000001C40AD6F75747075745F746F6B656E73C4080000000000000840AA63686172616374657273C4080000000000001440AC6163746976655F7573657273C4081A3C3A182B16513FA5657665727988A773746172745F73C410EA5FED838744C33F13DF6593B774C33FAA656C61707365645F6D73C410DF35E84B6FFFE23F060FD3BEB9BFDC3FAA636F6E6E6563745F6D73C410535DC0CB0C1BD03F31CD74AF93FAD43FAE73746172745F64656C61795F6D73C410000000000000F87F000000000000F87FA7776169745F6D73C410357F4C6BD3D8BE3F3657CD7344BED83FA47475726EC41000000000000000000000000000000000A9737563636565646564C410000000000000F03F0000000000000000A66661696C6564C4100000000000000000000000000000F03FA26F6BDE0012A773746172745F73C408EA5FED838744C33FAA656C61707365645F6D73C408DF35E84B6FFFE23FAE73746172745F64656C61795F6D73C408000000000000F87FA7747466745F6D73C4085C381092054CE23FAF66697273745F616E737765725F6D73C4085C381092054CE23FA774706F745F6D73C4080000000000000000AE6C6F6E676573745F6761705F6D73C4080000000000000000A871756575655F6D73C408000000000000F87FAA70726566696C6C5F6D73C408000000000000F87FAA63686172616374657273C4080000000000001440AB6368756E6B5F636F756E74C4080000000000000840AC696E7075745F746F6B656E73C4080000000000001C40AD6F75747075745F746F6B656E73C4080000000000000840AD6361636865645F746F6B656E73C408000000000000F87FB0726561736F6E696E675F746F6B656E73C408000000000000F87FAA6D61785F746F6B656E73C4080000000000006040AA6C6174656E63795F6D73C408DF35E84B6FFFE23FB36F75747075745F746F6B656E735F7065725F73C4080513560438BDB340');
INSERT INTO "digests" VALUES('20261225-204735-1473e1',0,'blocks-1',X'9192C4080000000000000000C4080200000000000000');
INSERT INTO "digests" VALUES('20261225-204735-1473e1',0,'incidents-1',X'85A66661696C656491DE0020A56C6576656C00A67761726D7570C2A66E756D62657201A47573657200A47475726E00A76F7574636F6D65A8687474705F343239A664657461696CA9736C6F7720646F776EAB687474705F737461747573CD01ADAA726571756573745F6964C0AD66696E6973685F726561736F6EC0A773746172745F73CB3FC374B79365DF13AE73746172745F64656C61795F6D73C0A7776169745F6D73CB3FD8BE4473CD5736AA636F6E6E6563745F6D73CB3FD4FA93AF74CD31AD66697273745F627974655F6D73CB3FDCBFB9BED30F06A7747466745F6D73C0AF66697273745F616E737765725F6D73C0AA656C61707365645F6D73CB3FDCBFB9BED30F06A774706F745F6D73C0AE6C6F6E676573745F6761705F6D73C0A871756575655F6D73C0AA70726566696C6C5F6D73C0AC696E7075745F746F6B656E73C0AD6F75747075745F746F6B656E73C0AD6361636865645F746F6B656E73C0B0726561736F6E696E675F746F6B656E73C0AA6D61785F746F6B656E73CC80AC746F6B656E5F736F75726365C0AA6368617261637465727300AB6368756E6B5F636F756E74C0A66368756E6B73959090909090AA7472616E736372697074C0A7736C6F7765737491DE0020A56C6576656C00A67761726D7570C2A66E756D62657200A47573657200A47475726E00A76F7574636F6D65A26F6BA664657461696CC0AB687474705F737461747573CCC8AA726571756573745F6964C0AD66696E6973685F726561736F6EA66C656E677468A773746172745F73CB3FC3448783ED5FEAAE73746172745F64656C61795F6D73C0A7776169745F6D73CB3FBED8D36B4C7F35AA636F6E6E6563745F6D73CB3FD01B0CCBC05D53AD66697273745F627974655F6D73CB3FE24C059210385CA7747466745F6D73CB3FE24C059210385CAF66697273745F616E737765725F6D73CB3FE24C059210385CAA656C61707365645F6D73CB3FE2FF6F4BE835DFA774706F745F6D73CB0000000000000000AE6C6F6E676573745F6761705F6D73CB0000000000000000A871756575655F6D73C0AA70726566696C6C5F6D73C0AC696E7075745F746F6B656E7307AD6F75747075745F746F6B656E7303AD6361636865645F746F6B656E73C0B0726561736F6E696E675F746F6B656E73C0AA6D61785F746F6B656E73CC80AC746F6B656E5F736F75726365A57573616765AA6368617261637465727305AB6368756E6B5F636F756E7403A66368756E6B73959090909090AA7472616E736372697074C0A86578616D706C657381A8687474705F34323984A66E756D62657201A67761726D7570C2A566616374739292A644657461696CA9736C6F7720646F776E92AB4854545020737461747573A3343239A4626F6479D9237B226572726F72223A207B226D657373616765223A2022736C6F7720646F776E227D7DAD7761726D75705F6572726F727380A86F726967696E5F73CB3FC3448783ED5FEA');
CREATE TABLE jobs (
	run_id TEXT NOT NULL, 
	owner_id TEXT, 
	test_id TEXT, 
	queued_at DOUBLE NOT NULL, 
	document TEXT NOT NULL, 
	claimed_by TEXT, 
	claimed_at DOUBLE, 
	announced TEXT, 
	undelivered TEXT, 
	CONSTRAINT pk_jobs PRIMARY KEY (run_id), 
	CONSTRAINT fk_jobs_run_id FOREIGN KEY(run_id) REFERENCES runs (id)
);
INSERT INTO "jobs" VALUES('20261225-204739-858d34','41e19fe0478e','7333ee624374',1.79823165954710841181e+09,'{"name":"A test","description":"Kept","target":"d9ab4bc7b99c","options":{"concurrency":"1,2","slo":["ttft_p95<500ms"]},"messages":[],"dataset":"b77e893151c9","trace":null,"webhooks":["90a3c764c491"]}',NULL,NULL,NULL,NULL);
CREATE TABLE requests (
	run_id TEXT NOT NULL, 
	level INTEGER NOT NULL, 
	warmup BOOLEAN NOT NULL, 
	number BIGINT NOT NULL, 
	user BIGINT NOT NULL, 
	turn INTEGER NOT NULL, 
	outcome TEXT NOT NULL, 
	detail TEXT, 
	http_status INTEGER, 
	request_id TEXT, 
	finish_reason TEXT, 
	start_s DOUBLE NOT NULL, 
	start_delay_ms DOUBLE, 
	wait_ms DOUBLE NOT NULL, 
	connect_ms DOUBLE, 
	first_byte_ms DOUBLE, 
	ttft_ms DOUBLE, 
	first_answer_ms DOUBLE, 
	elapsed_ms DOUBLE NOT NULL, 
	tpot_ms DOUBLE, 
	longest_gap_ms DOUBLE, 
	queue_ms DOUBLE, 
	prefill_ms DOUBLE, 
	input_tokens BIGINT, 
	output_tokens BIGINT, 
	cached_tokens BIGINT, 
	reasoning_tokens BIGINT, 
	max_tokens BIGINT, 
	token_source TEXT, 
	characters BIGINT NOT NULL, 
	chunk_count BIGINT, 
	chunks BLOB NOT NULL, 
	transcript BLOB NOT NULL, 
	CONSTRAINT pk_requests PRIMARY KEY (run_id, level, warmup, number), 
	CONSTRAINT fk_requests_run_id FOREIGN KEY(run_id) REFERENCES runs (id)
);
INSERT INTO "requests" VALUES('20261225-204735-1473e1',0,0,0,0,0,'ok',NULL,200,NULL,'length',0.15052885,NULL,0.120496,0.251651,0.57178,0.57178,0.57178,0.593681,0.0,0.0,NULL,NULL,7,3,NULL,NULL,128,'usage',5,3,X'9593CD023BCD023BCD023B93A161A22062A22063909093010101',X'7801358D410AC2301444EFF2D72DA22BE955444A48C636B4F929C98F28A5205EC143B871D31BB8F060A65497F3E631F3F8DC4672DEA0A78A1C15E410A36A10A93A8C147C8FCC5344C895F62C60C9A0B5341DB3AB2EB5F80E9CEDED6E5F509400E5A89290F04FB51FC4FA4519C9B2EE93419D968B559BA6FBEB375CCA75C02CB8C806E77C54AE73B304C5F1845082B537969BA76E137730EF2F5C8747BD');
INSERT INTO "requests" VALUES('20261225-204735-1473e1',0,0,1,0,0,'http_429','slow down',429,NULL,NULL,0.151999423,NULL,0.386613,0.327794,0.449202,NULL,NULL,0.449202,NULL,NULL,NULL,NULL,NULL,NULL,NULL,NULL,128,NULL,0,NULL,X'959090909090',X'7801358E510AC2301044AF52D6DF8AA808D2AB8894D02E6D34C9866443951010AFE00DFC16F1105EC2DB9852FDDB9D79BB33B7F72582A6161554A0A1048DDE8B0E3D54BB088E14663D7874D96AC8301ACE422F21ED332B4E35D3114DA697AB6D099E1D0A0D15BB80FFAD26CB92462482348D0A2DD6618C98B094AE8FDFE3399F2DBE84B54A3662BC591C3C99E7DF55683AEEEFEBCD6716019D23075591CB4F85F30C5ED150B4341848E90B503B5011');
INSERT INTO "requests" VALUES('20261225-204737-6a2313',0,0,0,0,0,'ok',NULL,200,NULL,'length',0.156735673,NULL,0.072436,0.305402,0.435385,0.435385,0.435385,0.463107,0.0,0.0,NULL,NULL,7,3,NULL,NULL,128,'usage',5,3,X'9593CD01B3CD01B3CD01B393A161A22062A22063909093010101',X'7801358D410AC2301444EFF2D72DA22BE955444A48C636B4F929C98F28A5205EC143B871D31BB8F060A65497F3E631F3F8DC4672DEA0A78A1C15E410A36A10A93A8C147C8FCC5344C895F62C60C9A0B5341DB3AB2EB5F80E9CEDED6E5F509400E5A89290F04FB51FC4FA4519C9B2EE93419D968B559BA6FBEB375CCA75C02CB8C806E77C54AE73B304C5F1845082B537969BA76E137730EF2F5C8747BD');
CREATE TABLE runs (
	id TEXT NOT NULL, 
	status TEXT NOT NULL, 
	created_at DOUBLE NOT NULL, 
	alive_at DOUBLE NOT NULL, 
	stop_asked BOOLEAN NOT NULL, 
	document TEXT NOT NULL, 
	cursor TEXT NOT NULL, 
	CONSTRAINT pk_runs PRIMARY KEY (id)
);
INSERT INTO "runs" VALUES('20261225-204735-1473e1','completed',1.79823165559262084962e+09,1.79823165574950432775e+09,0,'{
  "format": 1,
  "id": "20261225-204735-1473e1",
  "name": null,
  "status": "completed",
  "error": null,
  "started_at": "2026-12-25T20:47:35.592+00:00",
  "ended_at": "2026-12-25T20:47:35.889+00:00",
  "settings": {
    "url": "http://127.0.0.1:34897/v1/chat/completions",
    "endpoint": "chat",
    "model": "m",
    "concurrency": [
      1
    ],
    "rate": null,
    "arrival": null,
    "burstiness": null,
    "ramp_s": null,
    "trace": null,
    "trace_speed": null,
    "requests": 2,
    "requests_per_user": null,
    "duration_s": null,
    "warmup": 0,
    "max_total_tokens": null,
    "prompt": "hi",
    "dataset": null,
    "dataset_digest": null,
    "input_tokens": null,
    "input_tokens_max": null,
    "prefix_tokens": null,
    "turns": null,
    "think_time_s": null,
    "max_tokens": 128,
    "temperature": null,
    "stream": true,
    "ignore_eos": false,
    "usage": true,
    "thinking": null,
    "reasoning_model": false,
    "extra": {},
    "header_names": [],
    "proxy": null,
    "timeout_s": 600.0,
    "idle_timeout_s": 120.0,
    "slo": [],
    "tokenizer": null,
    "seed": 44469421985941,
    "processes": 1
  },
  "slo_met": null,
  "warnings": [
    "At 1 user, 1 of 2 requests failed with http_429: slow down (Lower the load, or raise the quota.)",
    "At 1 user, replies were shorter than the 128 tokens asked. Try --ignore-eos.",
    "Every request had the same prompt, which a server may answer from its cache. --input-tokens makes prompts that differ.",
    "At 1 user, fewer than 20 requests succeeded: too few to trust p95 and above."
  ],
  "levels": [
    {
      "concurrency": 1,
      "rate": null,
      "duration_s": 0.001919775,
      "requests": {
        "ok": 1,
        "failed": 1,
        "cancelled": 0
      },
      "errors": {
        "http_429": 1
      },
      "finish_reasons": {
        "length": 1
      },
      "warmup_requests": {
        "ok": 0,
        "failed": 0,
        "cancelled": 0
      },
      "input_tokens": 7,
      "output_tokens": 3,
      "cached_tokens": null,
      "reasoning_tokens": null,
      "max_tokens": 128,
      "characters": 5,
      "chunks": 3,
      "token_source": "usage",
      "requests_per_s": 520.894375642979,
      "output_tokens_per_s": 1562.6831269289369,
      "goodput_per_s": null,
      "ttft_ms": {
        "mean": 0.57178,
        "min": 0.57178,
        "p50": 0.57178,
        "p90": 0.57178,
        "p95": 0.57178,
        "p99": 0.57178,
        "p999": 0.57178,
        "max": 0.57178
      },
      "first_answer_ms": {
        "mean": 0.57178,
        "min": 0.57178,
        "p50": 0.57178,
        "p90": 0.57178,
        "p95": 0.57178,
        "p99": 0.57178,
        "p999": 0.57178,
        "max": 0.57178
      },
      "chunk_gap_ms": {
        "mean": 0.0,
        "min": 0.0,
        "p50": 0.0,
        "p90": 0.0,
        "p95": 0.0,
        "p99": 0.0,
        "p999": 0.0,
        "max": 0.0
      },
      "tpot_ms": {
        "mean": 0.0,
        "min": 0.0,
        "p50": 0.0,
        "p90": 0.0,
        "p95": 0.0,
        "p99": 0.0,
        "p999": 0.0,
        "max": 0.0
      },
      "latency_ms": {
        "mean": 0.593681,
        "min": 0.593681,
        "p50": 0.593681,
        "p90": 0.593681,
        "p95": 0.593681,
        "p99": 0.593681,
        "p999": 0.593681,
        "max": 0.593681
      },
      "connect_ms": {
        "mean": 0.289722,
        "min": 0.251651,
        "p50": 0.289722,
        "p90": 0.32018,
        "p95": 0.323987,
        "p99": 0.327033,
        "p999": 0.327718,
        "max": 0.327794
      },
      "start_delay_ms": null,
      "queue_ms": null,
      "prefill_ms": null,
      "ttft_rest_ms": null,
      "per_request": {
        "chunks": {
          "mean": 3.0,
          "min": 3.0,
          "p50": 3.0,
          "p90": 3.0,
          "p95": 3.0,
          "p99": 3.0,
          "p999": 3.0,
          "max": 3.0
        },
        "input_tokens": {
          "mean": 7.0,
          "min": 7.0,
          "p50": 7.0,
          "p90": 7.0,
          "p95": 7.0,
          "p99": 7.0,
          "p999": 7.0,
          "max": 7.0
        },
        "output_tokens": {
          "mean": 3.0,
          "min": 3.0,
          "p50": 3.0,
          "p90": 3.0,
          "p95": 3.0,
          "p99": 3.0,
          "p999": 3.0,
          "max": 3.0
        },
        "characters": {
          "mean": 5.0,
          "min": 5.0,
          "p50": 5.0,
          "p90": 5.0,
          "p95": 5.0,
          "p99": 5.0,
          "p999": 5.0,
          "max": 5.0
        },
        "output_tokens_per_s": {
          "mean": 5053.218816,
          "min": 5053.218816,
          "p50": 5053.218816,
          "p90": 5053.218816,
          "p95": 5053.218816,
          "p99": 5053.218816,
          "p999": 5053.218816,
          "max": 5053.218816
        }
      },
      "per_second": null,
      "per_minute": null,
      "slos": [],
      "client": {
        "limited": false,
        "reason": null,
        "lag_ms": null,
        "merged_share": 0.6666666666666666,
        "cpu_share": null,
        "peak_in_flight": 1,
        "mean_in_flight": 0.5432318891536769,
        "scheduled_per_s": null,
        "sent_per_s": null,
        "recording_lag_s": 0.007
      }
    }
  ]
}
','{"0":[0,937]}');
INSERT INTO "runs" VALUES('20261225-204737-6a2313','running',1.79823165752756762504e+09,1.7982316580366067886e+09,0,'{
  "format": 1,
  "id": "20261225-204737-6a2313",
  "name": null,
  "status": "running",
  "error": null,
  "started_at": "2026-12-25T20:47:37.527+00:00",
  "ended_at": null,
  "settings": {
    "url": "http://127.0.0.1:38241/v1/chat/completions",
    "endpoint": "chat",
    "model": "m",
    "concurrency": [
      1
    ],
    "rate": null,
    "arrival": null,
    "burstiness": null,
    "ramp_s": null,
    "trace": null,
    "trace_speed": null,
    "requests": null,
    "requests_per_user": 4,
    "duration_s": null,
    "warmup": 0,
    "max_total_tokens": null,
    "prompt": "hi",
    "dataset": null,
    "dataset_digest": null,
    "input_tokens": null,
    "input_tokens_max": null,
    "prefix_tokens": null,
    "turns": null,
    "think_time_s": null,
    "max_tokens": 128,
    "temperature": null,
    "stream": true,
    "ignore_eos": false,
    "usage": true,
    "thinking": null,
    "reasoning_model": false,
    "extra": {},
    "header_names": [],
    "proxy": null,
    "timeout_s": 600.0,
    "idle_timeout_s": 120.0,
    "slo": [],
    "tokenizer": null,
    "seed": 68665736904498,
    "processes": 1
  },
  "slo_met": null,
  "warnings": [],
  "levels": []
}
','{"0":[0,640]}');
INSERT INTO "runs" VALUES('20261225-204739-858d34','queued',1.79823165954710841181e+09,1.79823165954710841181e+09,0,'{
  "format": 1,
  "id": "20261225-204739-858d34",
  "name": "A test",
  "status": "queued",
  "error": null,
  "started_at": "2026-12-25T20:47:39.545+00:00",
  "ended_at": null,
  "settings": {
    "url": "http://127.0.0.1:38241/v1/chat/completions",
    "endpoint": "chat",
    "model": "m",
    "concurrency": [
      1,
      2
    ],
    "rate": null,
    "arrival": null,
    "burstiness": null,
    "ramp_s": null,
    "trace": null,
    "trace_speed": null,
    "requests": null,
    "requests_per_user": 4,
    "duration_s": null,
    "warmup": 0,
    "max_total_tokens": null,
    "prompt": null,
    "dataset": "rows.jsonl",
    "dataset_digest": null,
    "input_tokens": null,
    "input_tokens_max": null,
    "prefix_tokens": null,
    "turns": null,
    "think_time_s": null,
    "max_tokens": 128,
    "temperature": null,
    "stream": true,
    "ignore_eos": false,
    "usage": true,
    "thinking": null,
    "reasoning_model": false,
    "extra": {},
    "header_names": [],
    "proxy": null,
    "timeout_s": 600.0,
    "idle_timeout_s": 120.0,
    "slo": [
      "ttft_p95<500ms",
      "errors<1%"
    ],
    "tokenizer": null,
    "seed": 21883981320839,
    "processes": 1
  },
  "slo_met": null,
  "warnings": [],
  "levels": []
}
','{}');
CREATE TABLE sessions (
	digest TEXT NOT NULL, 
	user_id TEXT, 
	expires_at DOUBLE NOT NULL, 
	CONSTRAINT pk_sessions PRIMARY KEY (digest), 
	CONSTRAINT fk_sessions_user_id FOREIGN KEY(user_id) REFERENCES users (id)
);
INSERT INTO "sessions" VALUES('297c603d89a1ba4330cdcd17a20c230961af6b6d5b4b8270d9d1882c73161dbc','41e19fe0478e',1.79827485948956108095e+09);
CREATE TABLE targets (
	id TEXT NOT NULL, 
	owner_id TEXT, 
	created_at DOUBLE NOT NULL, 
	updated_at DOUBLE NOT NULL, 
	document TEXT NOT NULL, 
	CONSTRAINT pk_targets PRIMARY KEY (id)
);
INSERT INTO "targets" VALUES('d9ab4bc7b99c',NULL,1.79823165951087856296e+09,1.79823165951087856296e+09,'{"name":"m","url":"http://127.0.0.1:38241/v1","model":"m","key":"gAAAAABrLtZrnXisaGoaGJTgHdyrYki-dNc4_N8sZkgViqM1RkMvpjM2QWQgiemik_SW8qvgvqgWkBqzK-ekmT9DV1GWrXyDPg=="}');
CREATE TABLE tests (
	id TEXT NOT NULL, 
	owner_id TEXT, 
	created_at DOUBLE NOT NULL, 
	updated_at DOUBLE NOT NULL, 
	document TEXT NOT NULL, 
	CONSTRAINT pk_tests PRIMARY KEY (id)
);
INSERT INTO "tests" VALUES('7333ee624374','41e19fe0478e',1.79823165953694415089e+09,1.79823165953694415089e+09,'{"name":"A test","description":"Kept","target":"d9ab4bc7b99c","options":{"concurrency":"1,2","slo":["ttft_p95<500ms"]},"messages":[],"dataset":"b77e893151c9","trace":null,"webhooks":["90a3c764c491"]}');
CREATE TABLE upload_parts (
	upload_id TEXT NOT NULL, 
	number INTEGER NOT NULL, 
	content BLOB NOT NULL, 
	CONSTRAINT pk_upload_parts PRIMARY KEY (upload_id, number), 
	CONSTRAINT fk_upload_parts_upload_id FOREIGN KEY(upload_id) REFERENCES uploads (id)
);
INSERT INTO "upload_parts" VALUES('b77e893151c9',0,X'7B2270726F6D7074223A202266726F6D20612066696C65227D0A');
CREATE TABLE uploads (
	id TEXT NOT NULL, 
	owner_id TEXT, 
	created_at DOUBLE NOT NULL, 
	updated_at DOUBLE NOT NULL, 
	document TEXT NOT NULL, 
	CONSTRAINT pk_uploads PRIMARY KEY (id)
);
INSERT INTO "uploads" VALUES('b77e893151c9','41e19fe0478e',1.79823165951946377753e+09,1.79823165951946377753e+09,'{"name":"rows.jsonl","kind":"dataset","bytes":26,"media_type":"application/octet-stream","rows":1,"warnings":[]}');
CREATE TABLE users (
	id TEXT NOT NULL, 
	name TEXT NOT NULL, 
	password_hash TEXT NOT NULL, 
	admin BOOLEAN NOT NULL, 
	disabled BOOLEAN NOT NULL, 
	created_at DOUBLE NOT NULL, 
	CONSTRAINT pk_users PRIMARY KEY (id)
);
INSERT INTO "users" VALUES('41e19fe0478e','ann','$argon2id$v=19$m=65536,t=3,p=4$aCun/HrA4WRgI0rzSSRRbQ$2xdoFoO/L5JfquG714HExDYL0MPHRNwad0FML6U00dw',1,0,1.79823165928557825088e+09);
CREATE TABLE webhooks (
	id TEXT NOT NULL, 
	owner_id TEXT, 
	created_at DOUBLE NOT NULL, 
	updated_at DOUBLE NOT NULL, 
	document TEXT NOT NULL, 
	CONSTRAINT pk_webhooks PRIMARY KEY (id)
);
INSERT INTO "webhooks" VALUES('90a3c764c491',NULL,1.79823165949900627136e+09,1.79823165950709819792e+09,'{"name":"Team","kind":"feishu","host":"127.0.0.1","sealed_url":"gAAAAABrLtZrib6VTD5t7JwAouYa7jPa4UCbyWpmooiYGl6qsiH0gYIJ2b3LxjHKyT8sWojLG59pHM9CmeawthofgtgcnIbpkK5e1p4Ok25PJHRkylbGGUjht6x21X_82xgvFHbKDRSB","sealed_secret":"gAAAAABrLtZrfvkGBSF2Mf8XvEktlWdXiXU1kakkRQcfbCx1pNOLO8pT4ZT3r2Ya0HkCHKf_30YVO6Rvku2zE1VYFTxO3yfuRA==","last_delivery":{"at":1798231659.5061588,"error":null}}');
CREATE UNIQUE INDEX users_by_name ON users (name);
CREATE INDEX requests_in_order ON requests (run_id, level, start_s);
COMMIT;
