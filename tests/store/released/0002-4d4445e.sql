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
INSERT INTO "digests" VALUES('20261231-112224-e6c629',0,'samples-1',X'89A86F7574636F6D657384A26F6B02A963616E63656C6C656400A66572726F727380A86578616D706C657380A67761726D757084A26F6B00A963616E63656C6C656400A66572726F727380A86578616D706C657380AE66696E6973685F726561736F6E7381A66C656E67746802AD746F6B656E5F736F757263657391A57573616765A46761707392C4200000000000000000890400000000000009050000000000005807000000000000C4200100000000000000010000000000000001000000000000000100000000000000A86F726967696E5F73CB3FD229FA417186CDA874696D656C696E6587A773746172746564C4080000000000000040A9737563636565646564C4080000000000000040A66661696C6564C4080000000000000000AC696E7075745F746F6B656E73C4080000000000001440AD6F75747075745F746F6B656E73C4080000000000001840AA63686172616374657273C4080000000000003840AC6163746976655F7573657273C408FFFB5662D387803FA5657665727988A773746172745F73C410CD867141FA29D23F5E10450C313AD23FAA656C61707365645F6D73C410782634492C490D40F2D077B7B2A41140AA636F6E6E6563745F6D73C41035EF384547121640666CE8667FA0DD3FAE73746172745F64656C61795F6D73C410000000000000F87F000000000000F87FA7776169745F6D73C4107427D87F9D9BB63FBCCADAA6785CAC3FA47475726EC41000000000000000000000000000000000A9737563636565646564C410000000000000F03F000000000000F03FA66661696C6564C41000000000000000000000000000000000A26F6BDE0012A773746172745F73C410CD867141FA29D23F5E10450C313AD23FAA656C61707365645F6D73C410782634492C490D40F2D077B7B2A41140AE73746172745F64656C61795F6D73C410000000000000F87F000000000000F87FA7747466745F6D73C410A19E3E027FF80240211D1EC2F8E9F53FAF66697273745F616E737765725F6D73C410A19E3E027FF80240211D1EC2F8E9F53FA774706F745F6D73C410AE0FEB8D5AA1E43F5393E00D6954F83FAE6C6F6E676573745F6761705F6D73C410AE0FEB8D5AA1F43FF2EA1C03B217FE3FA871756575655F6D73C41000000000000000000000000000000000AA70726566696C6C5F6D73C41052B81E85EB510140B4C876BE9F1AF53FAA63686172616374657273C41000000000000028400000000000002840AB6368756E6B5F636F756E74C41000000000000008400000000000000840AC696E7075745F746F6B656E73C41000000000000000400000000000000840AD6F75747075745F746F6B656E73C41000000000000008400000000000000840AD6361636865645F746F6B656E73C41000000000000000000000000000000000B0726561736F6E696E675F746F6B656E73C410000000000000F87F000000000000F87FAA6D61785F746F6B656E73C41000000000000008400000000000000840AA6C6174656E63795F6D73C410782634492C490D40F2D077B7B2A41140B36F75747075745F746F6B656E735F7065725F73C41052DFBC3A129C8940FDFF129724418540');
INSERT INTO "digests" VALUES('20261231-112224-e6c629',0,'blocks-1',X'9192C4200000000000000000890400000000000009050000000000005807000000000000C4200100000000000000010000000000000001000000000000000100000000000000');
INSERT INTO "digests" VALUES('20261231-112224-e6c629',0,'incidents-1',X'85A66661696C656490A7736C6F7765737492DE0020A56C6576656C00A67761726D7570C2A66E756D62657201A47573657201A47475726E00A76F7574636F6D65A26F6BA664657461696CC0AB687474705F737461747573CCC8AA726571756573745F6964D9247265715F3262363565363330666161353263343461613163323337626130386534333062AD66696E6973685F726561736F6EA66C656E677468A773746172745F73CB3FD23A310C45105EAE73746172745F64656C61795F6D73C0A7776169745F6D73CB3FAC5C78A6DACABCAA636F6E6E6563745F6D73CB3FDDA07F66E86C66AD66697273745F627974655F6D73CB3FCA225FA658C4BDA7747466745F6D73CB3FF5E9F8C21E1D21AF66697273745F616E737765725F6D73CB3FF5E9F8C21E1D21AA656C61707365645F6D73CB4011A4B2B777D0F2A774706F745F6D73CB3FF854690DE09353AE6C6F6E676573745F6761705F6D73CB3FFE17B2031CEAF2A871756575655F6D73CB0000000000000000AA70726566696C6C5F6D73CB3FF51A9FBE76C8B4AC696E7075745F746F6B656E7303AD6F75747075745F746F6B656E7303AD6361636865645F746F6B656E7300B0726561736F6E696E675F746F6B656E73C0AA6D61785F746F6B656E7303AC746F6B656E5F736F75726365A57573616765AA636861726163746572730CAB6368756E6B5F636F756E7403A66368756E6B73959090909090AA7472616E736372697074C0DE0020A56C6576656C00A67761726D7570C2A66E756D62657200A47573657200A47475726E00A76F7574636F6D65A26F6BA664657461696CC0AB687474705F737461747573CCC8AA726571756573745F6964D9247265715F3536666164653965303738373531613937623535323466333833613962636165AD66696E6973685F726561736F6EA66C656E677468A773746172745F73CB3FD229FA417186CDAE73746172745F64656C61795F6D73C0A7776169745F6D73CB3FB69B9D7FD82774AA636F6E6E6563745F6D73CB401612474538EF35AD66697273745F627974655F6D73CB3FEA149A5657FB6AA7747466745F6D73CB4002F87F023E9EA1AF66697273745F616E737765725F6D73CB4002F87F023E9EA1AA656C61707365645F6D73CB400D492C49342678A774706F745F6D73CB3FE4A15A8DEB0FAEAE6C6F6E676573745F6761705F6D73CB3FF4A15A8DEB0FAEA871756575655F6D73CB0000000000000000AA70726566696C6C5F6D73CB400151EB851EB852AC696E7075745F746F6B656E7302AD6F75747075745F746F6B656E7303AD6361636865645F746F6B656E7300B0726561736F6E696E675F746F6B656E73C0AA6D61785F746F6B656E7303AC746F6B656E5F736F75726365A57573616765AA636861726163746572730CAB6368756E6B5F636F756E7403A66368756E6B73959090909090AA7472616E736372697074C0A86578616D706C657380AD7761726D75705F6572726F727380A86F726967696E5F73CB3FD229FA417186CD');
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
INSERT INTO "jobs" VALUES('20261231-112224-e6c629','a829f288858f','551e50691246',1.79871614480303120614e+09,'{"name":"Rows","description":"Kept","target":"9caab47bfe3c","options":{"concurrency":2,"requests":2,"max_tokens":3,"slo":["ttft_p95<5s"]},"messages":[],"dataset":"d68eb09ec4ab","trace":null,"webhooks":["4d4672205e89"]}','a-host http://127.0.0.1:46093',1.79871614484012055392e+09,'end','The webhook ''A hook'' missed the start. It answered 404: {"error":{"message":"There is no /************ here. The routes are /v1/chat/completions, /v1/completions, /v1/embeddings, /v1/responses, /v1/messages, /v1/models, /health, /stats.","type":"invalid_request_error","param":null,"code":null}}
The webhook ''A hook'' missed the end. It answered 404: {"error":{"message":"There is no /************ here. The routes are /v1/chat/completions, /v1/completions, /v1/embeddings, /v1/responses, /v1/messages, /v1/models, /health, /stats.","type":"invalid_request_error","param":null,"code":null}}
');
INSERT INTO "jobs" VALUES('20261231-112226-1d5243','aecfd9f42146','7255d9327ff5',1.79871614610889911647e+09,'{"name":"A picture","description":"","target":"9caab47bfe3c","options":{"rate":0.001,"arrival":"constant","requests":2,"max_tokens":2},"messages":[{"role":"user","text":"What is this?","images":[{"upload":"a476ba6cfa33"}]}],"dataset":null,"trace":null,"webhooks":[]}','a-host http://127.0.0.1:46093',1.79871614611461448675e+09,'end',NULL);
INSERT INTO "jobs" VALUES('20261231-112227-e518a0','a829f288858f','551e50691246',1.79871614728870224952e+09,'{"name":"Rows","description":"Kept","target":"9caab47bfe3c","options":{"concurrency":2,"requests":2,"max_tokens":3,"slo":["ttft_p95<5s"]},"messages":[],"dataset":"d68eb09ec4ab","trace":null,"webhooks":["4d4672205e89"]}',NULL,NULL,NULL,NULL);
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
INSERT INTO "requests" VALUES('20261231-112224-e6c629',0,0,0,0,0,'ok',NULL,200,'req_56fade9e078751a97b5524f383a9bcae','length',0.283812107,NULL,0.088312,5.51785,0.815015,2.371336,2.371336,3.660729,0.6446965,1.289393,0.0,2.165,2,3,0,NULL,3,'usage',12,3,X'9593CD0943CD0943CD0E4C93A420746865A420746865A420746865909093010101',X'7801354E4B4EC33010BD0A1AB1ACC5270D6972158422D77E69AD2676B1C7101465D76D573D042CCAA23760C125B80D0EA5BB99F73F7CEF07EA9C464B1505D3C5563234CDA84308728540D5E340DEB5487C0CF08952CE322C27A0313EF09577AF343E258BEC6B761BD864CA6614D8437654B18FB87CB5DBB27193602063551B35EA38F59C65E3B83BFEA70B7EDBE2C4E8F9062FA94D9CE33E95546B884994467D5827FE80137B6943032F6095D3C6AEDED53ADA0DF4B1171ECF118185D13FD7E9AEF387466A94B82D16457E27CB6299E7F7F3265B64B25C2A89AF5F238B67FC');
INSERT INTO "requests" VALUES('20261231-112224-e6c629',0,0,1,1,0,'ok',NULL,200,'req_2b65e630faa52c44aa1c237ba08e430b','length',0.284801733,NULL,0.055393,0.462921,0.204174,1.369622,1.369622,4.410838,1.520608,1.880785,0.0,1.319,3,3,0,NULL,3,'usage',12,3,X'9593CD0559CD09E2CD113A93A420746865A420746865A420746865909093010101',X'7801358E4D4EC3301085AF52592C6B1192B4A01C0584A289FDDA5A4DEC628F211065C70DE00848B0288BDE00092EC16D7028EC66DECF7CF3F4F53C88CE69B4A212C174B125861673D121045A2388EA6A10DEB5487E0CF0C952CE322C27E1E10E8631BB846951CD3E5FC4789D9AD4D7ECB6B0A95BCC45600FEA44C53EE27FABDD8E8D9B02833056B551A38E13EE181BC7C7FD1F44F2FD0E0746CFA7B84D50793CF7AE486D20A750FAEDCD3AF92B1CD8930D2B7809AB9C3676FDAA36D16EA1F7BDF4B889082C8DFE3E49739D37CB059645B6225AE4AA2C89CE545E9C37945DA02CB2E6E3072C1C6AA6');
INSERT INTO "requests" VALUES('20261231-112226-1d5243',0,0,0,0,0,'ok',NULL,200,'req_e0f453d094d0a6e4af9f7fdd4acaeae5','length',0.155292997,1.024622,0.451083,1.62258,0.532835,3.857985,3.857985,3.857985,0.0,0.0,0.0,3.55,3,2,0,NULL,2,'usage',8,2,X'9592CD0F11CD0F1192A420746865A4207468659090920101',X'78014550C14E0231108D7F421A8F6C405D50D61003846030C188010F866CEA76B6DBB0DB623BAB90CDDEFC033F420F78E00FBCF811FE8DEDA2B187E99B796F2679EFF5EBE0B22099629092801891E5294560A44E323086723024B82F885629583E37A02D15298920B16270B3720CC21A2D537D01B94B28D684A96122CC0529EB05F99589CC9E0C739D5AED3F0E0AE2460161146950CD1B2BC9CF1FA881B65F17F3FEF5F4B97935E2AA67DFE476960C67DCC1A12BFD81ABBD5E3B5EE1DC81C1321DDECCA7BE1C4DAA05CE077D7676B4C16AA73F9ECE5A43BD1C73CEBB5D52968B7261DDD275886A09D2FA3DAE13831A684602D439FC75A15AA1504E501021A33467D6898B682F2BCB97ED6F309E73BB735934E0C906E5EDCF7D44344AC073229BE7BB545E35D8A1A6D2C4A03D90916242F2B728C9E512D876ED6978CCC1A027D8F7A1C5213463BF75C29A1D9F35691B7C1A77E2D398319F461428B43E7F00F88EA4C9');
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
INSERT INTO "runs" VALUES('20261231-112224-e6c629','completed',1.79871614480303120614e+09,1.79871614579782342913e+09,0,'{
  "format": 1,
  "id": "20261231-112224-e6c629",
  "name": "Rows",
  "status": "completed",
  "error": null,
  "started_at": "2026-12-31T11:22:25.495+00:00",
  "ended_at": "2026-12-31T11:22:25.973+00:00",
  "settings": {
    "url": "http://127.0.0.1:35995/v1/chat/completions",
    "endpoint": "chat",
    "model": "simulated",
    "concurrency": [
      2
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
    "prompt": null,
    "dataset": "rows.jsonl",
    "dataset_digest": "d2a8a423920bfd2d",
    "input_tokens": null,
    "input_tokens_max": null,
    "prefix_tokens": null,
    "turns": null,
    "think_time_s": null,
    "max_tokens": 3,
    "temperature": null,
    "stream": true,
    "ignore_eos": false,
    "usage": true,
    "thinking": null,
    "reasoning_model": false,
    "extra": {},
    "header_names": [
      "X-Team"
    ],
    "proxy": null,
    "timeout_s": 600.0,
    "idle_timeout_s": 120.0,
    "slo": [
      "ttft_p95<5s",
      "errors<1%"
    ],
    "tokenizer": null,
    "seed": 181387023344382,
    "processes": 1,
    "ray": null,
    "nodes": null
  },
  "slo_met": true,
  "warnings": [
    "At 2 users, fewer than 20 requests succeeded: too few to trust p95 and above."
  ],
  "levels": [
    {
      "concurrency": 2,
      "rate": null,
      "duration_s": 0.005400464,
      "requests": {
        "ok": 2,
        "failed": 0,
        "cancelled": 0
      },
      "errors": {},
      "finish_reasons": {
        "length": 2
      },
      "warmup_requests": {
        "ok": 0,
        "failed": 0,
        "cancelled": 0
      },
      "input_tokens": 5,
      "output_tokens": 6,
      "cached_tokens": 0,
      "reasoning_tokens": null,
      "max_tokens": 6,
      "characters": 24,
      "chunks": 6,
      "token_source": "usage",
      "requests_per_s": 370.3385486876683,
      "output_tokens_per_s": 1111.015646063005,
      "goodput_per_s": 370.3385486876683,
      "ttft_ms": {
        "mean": 1.870479,
        "min": 1.369622,
        "p50": 1.870479,
        "p90": 2.271165,
        "p95": 2.32125,
        "p99": 2.361319,
        "p999": 2.370334,
        "max": 2.371336
      },
      "first_answer_ms": {
        "mean": 1.870479,
        "min": 1.369622,
        "p50": 1.870479,
        "p90": 2.271165,
        "p95": 2.32125,
        "p99": 2.361319,
        "p999": 2.370334,
        "max": 2.371336
      },
      "chunk_gap_ms": {
        "mean": 1.0825,
        "min": 0.0,
        "p50": 1.225,
        "p90": 1.7027,
        "p95": 1.79135,
        "p99": 1.86227,
        "p999": 1.878227,
        "max": 1.88
      },
      "tpot_ms": {
        "mean": 1.082652,
        "min": 0.644697,
        "p50": 1.082652,
        "p90": 1.433017,
        "p95": 1.476812,
        "p99": 1.511849,
        "p999": 1.519732,
        "max": 1.520608
      },
      "latency_ms": {
        "mean": 4.035783,
        "min": 3.660729,
        "p50": 4.035783,
        "p90": 4.335827,
        "p95": 4.373333,
        "p99": 4.403337,
        "p999": 4.410088,
        "max": 4.410838
      },
      "connect_ms": {
        "mean": 2.990385,
        "min": 0.462921,
        "p50": 2.990386,
        "p90": 5.012357,
        "p95": 5.265104,
        "p99": 5.467301,
        "p999": 5.512795,
        "max": 5.51785
      },
      "start_delay_ms": null,
      "queue_ms": {
        "mean": 0.0,
        "min": 0.0,
        "p50": 0.0,
        "p90": 0.0,
        "p95": 0.0,
        "p99": 0.0,
        "p999": 0.0,
        "max": 0.0
      },
      "prefill_ms": {
        "mean": 1.742,
        "min": 1.319,
        "p50": 1.742,
        "p90": 2.0804,
        "p95": 2.1227,
        "p99": 2.15654,
        "p999": 2.164154,
        "max": 2.165
      },
      "ttft_rest_ms": {
        "mean": 0.128479,
        "min": 0.050622,
        "p50": 0.128479,
        "p90": 0.190765,
        "p95": 0.19855,
        "p99": 0.204779,
        "p999": 0.20618,
        "max": 0.206336
      },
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
          "mean": 2.5,
          "min": 2.0,
          "p50": 2.5,
          "p90": 2.9,
          "p95": 2.95,
          "p99": 2.99,
          "p999": 2.999,
          "max": 3.0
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
          "mean": 12.0,
          "min": 12.0,
          "p50": 12.0,
          "p90": 12.0,
          "p95": 12.0,
          "p99": 12.0,
          "p999": 12.0,
          "max": 12.0
        },
        "output_tokens_per_s": {
          "mean": 749.825884,
          "min": 680.142866,
          "p50": 749.825884,
          "p90": 805.572298,
          "p95": 812.540599,
          "p99": 818.115241,
          "p999": 819.369535,
          "max": 819.508901
        }
      },
      "per_second": null,
      "per_minute": null,
      "slos": [
        {
          "slo": "ttft_p95<5s",
          "value": 2.32125,
          "met": true
        },
        {
          "slo": "errors<1%",
          "value": 0.0,
          "met": true
        }
      ],
      "client": {
        "limited": false,
        "reason": null,
        "lag_ms": null,
        "merged_share": 0.16666666666666666,
        "cpu_share": null,
        "peak_in_flight": 2,
        "mean_in_flight": 1.4946062042076385,
        "scheduled_per_s": null,
        "sent_per_s": null,
        "recording_lag_s": 0.016
      }
    }
  ]
}
','{"0":[0,3311]}');
INSERT INTO "runs" VALUES('20261231-112226-1d5243','interrupted',1.79871614610889911647e+09,1.79871614716940283777e+09,0,'{
  "format": 1,
  "id": "20261231-112226-1d5243",
  "name": "A picture",
  "status": "interrupted",
  "error": "The server was stopped before the run had ended.",
  "started_at": "2026-12-31T11:22:26.641+00:00",
  "ended_at": "2026-12-31T11:22:27.666+00:00",
  "settings": {
    "url": "http://127.0.0.1:35995/v1/chat/completions",
    "endpoint": "chat",
    "model": "simulated",
    "concurrency": null,
    "rate": [
      0.001
    ],
    "arrival": "constant",
    "burstiness": null,
    "ramp_s": null,
    "trace": null,
    "trace_speed": null,
    "requests": 2,
    "requests_per_user": null,
    "duration_s": null,
    "warmup": 0,
    "max_total_tokens": null,
    "prompt": null,
    "dataset": "messages.jsonl",
    "dataset_digest": "1cc774258635951f",
    "input_tokens": null,
    "input_tokens_max": null,
    "prefix_tokens": null,
    "turns": null,
    "think_time_s": null,
    "max_tokens": 2,
    "temperature": null,
    "stream": true,
    "ignore_eos": false,
    "usage": true,
    "thinking": null,
    "reasoning_model": false,
    "extra": {},
    "header_names": [
      "X-Team"
    ],
    "proxy": null,
    "timeout_s": 600.0,
    "idle_timeout_s": 120.0,
    "slo": [],
    "tokenizer": null,
    "seed": 36386538562753,
    "processes": 1,
    "ray": null,
    "nodes": null
  },
  "slo_met": null,
  "warnings": [
    "At 0.001 requests/s, the server or a proxy sent chunks in bursts, while the tester kept up. TTFT, gaps and TPOT show those bursts, and not the model''s own pace.",
    "At 0.001 requests/s, fewer than 20 requests succeeded: too few to trust p95 and above."
  ],
  "levels": [
    {
      "concurrency": null,
      "rate": 0.001,
      "duration_s": 0.003857985,
      "requests": {
        "ok": 1,
        "failed": 0,
        "cancelled": 0
      },
      "errors": {},
      "finish_reasons": {
        "length": 1
      },
      "warmup_requests": {
        "ok": 0,
        "failed": 0,
        "cancelled": 0
      },
      "input_tokens": 3,
      "output_tokens": 2,
      "cached_tokens": 0,
      "reasoning_tokens": null,
      "max_tokens": 2,
      "characters": 8,
      "chunks": 2,
      "token_source": "usage",
      "requests_per_s": 259.20266667703476,
      "output_tokens_per_s": 518.4053333540695,
      "goodput_per_s": null,
      "ttft_ms": {
        "mean": 3.857985,
        "min": 3.857985,
        "p50": 3.857985,
        "p90": 3.857985,
        "p95": 3.857985,
        "p99": 3.857985,
        "p999": 3.857985,
        "max": 3.857985
      },
      "first_answer_ms": {
        "mean": 3.857985,
        "min": 3.857985,
        "p50": 3.857985,
        "p90": 3.857985,
        "p95": 3.857985,
        "p99": 3.857985,
        "p999": 3.857985,
        "max": 3.857985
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
        "mean": 3.857985,
        "min": 3.857985,
        "p50": 3.857985,
        "p90": 3.857985,
        "p95": 3.857985,
        "p99": 3.857985,
        "p999": 3.857985,
        "max": 3.857985
      },
      "connect_ms": {
        "mean": 1.62258,
        "min": 1.62258,
        "p50": 1.62258,
        "p90": 1.62258,
        "p95": 1.62258,
        "p99": 1.62258,
        "p999": 1.62258,
        "max": 1.62258
      },
      "start_delay_ms": {
        "mean": 1.024622,
        "min": 1.024622,
        "p50": 1.024622,
        "p90": 1.024622,
        "p95": 1.024622,
        "p99": 1.024622,
        "p999": 1.024622,
        "max": 1.024622
      },
      "queue_ms": {
        "mean": 0.0,
        "min": 0.0,
        "p50": 0.0,
        "p90": 0.0,
        "p95": 0.0,
        "p99": 0.0,
        "p999": 0.0,
        "max": 0.0
      },
      "prefill_ms": {
        "mean": 3.55,
        "min": 3.55,
        "p50": 3.55,
        "p90": 3.55,
        "p95": 3.55,
        "p99": 3.55,
        "p999": 3.55,
        "max": 3.55
      },
      "ttft_rest_ms": {
        "mean": 0.307985,
        "min": 0.307985,
        "p50": 0.307985,
        "p90": 0.307985,
        "p95": 0.307985,
        "p99": 0.307985,
        "p999": 0.307985,
        "max": 0.307985
      },
      "per_request": {
        "chunks": {
          "mean": 2.0,
          "min": 2.0,
          "p50": 2.0,
          "p90": 2.0,
          "p95": 2.0,
          "p99": 2.0,
          "p999": 2.0,
          "max": 2.0
        },
        "input_tokens": {
          "mean": 3.0,
          "min": 3.0,
          "p50": 3.0,
          "p90": 3.0,
          "p95": 3.0,
          "p99": 3.0,
          "p999": 3.0,
          "max": 3.0
        },
        "output_tokens": {
          "mean": 2.0,
          "min": 2.0,
          "p50": 2.0,
          "p90": 2.0,
          "p95": 2.0,
          "p99": 2.0,
          "p999": 2.0,
          "max": 2.0
        },
        "characters": {
          "mean": 8.0,
          "min": 8.0,
          "p50": 8.0,
          "p90": 8.0,
          "p95": 8.0,
          "p99": 8.0,
          "p999": 8.0,
          "max": 8.0
        },
        "output_tokens_per_s": {
          "mean": 518.405333,
          "min": 518.405333,
          "p50": 518.405333,
          "p90": 518.405333,
          "p95": 518.405333,
          "p99": 518.405333,
          "p999": 518.405333,
          "max": 518.405333
        }
      },
      "per_second": null,
      "per_minute": null,
      "slos": [],
      "client": {
        "limited": false,
        "reason": null,
        "lag_ms": {
          "mean": 0.323278,
          "min": 0.0,
          "p50": 0.260268,
          "p90": 0.627559,
          "p95": 0.793649,
          "p99": 1.826289,
          "p999": 2.189954,
          "max": 2.230361
        },
        "merged_share": 0.5,
        "cpu_share": 0.0083,
        "peak_in_flight": 1,
        "mean_in_flight": 1.0000000000000002,
        "scheduled_per_s": null,
        "sent_per_s": null,
        "recording_lag_s": 0.37
      }
    }
  ]
}
','{"0":[0,1598]}');
INSERT INTO "runs" VALUES('20261231-112227-e518a0','queued',1.79871614728870224952e+09,1.79871614728870224952e+09,0,'{
  "format": 1,
  "id": "20261231-112227-e518a0",
  "name": "Rows",
  "status": "queued",
  "error": null,
  "started_at": "2026-12-31T11:22:27.265+00:00",
  "ended_at": null,
  "settings": {
    "url": "http://127.0.0.1:35995/v1/chat/completions",
    "endpoint": "chat",
    "model": "simulated",
    "concurrency": [
      2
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
    "prompt": null,
    "dataset": "rows.jsonl",
    "dataset_digest": null,
    "input_tokens": null,
    "input_tokens_max": null,
    "prefix_tokens": null,
    "turns": null,
    "think_time_s": null,
    "max_tokens": 3,
    "temperature": null,
    "stream": true,
    "ignore_eos": false,
    "usage": true,
    "thinking": null,
    "reasoning_model": false,
    "extra": {},
    "header_names": [
      "X-Team"
    ],
    "proxy": null,
    "timeout_s": 600.0,
    "idle_timeout_s": 120.0,
    "slo": [
      "ttft_p95<5s",
      "errors<1%"
    ],
    "tokenizer": null,
    "seed": 175825186316604,
    "processes": 1,
    "ray": null,
    "nodes": null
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
INSERT INTO "sessions" VALUES('520fb2359647c7e870b2c8ec6de577c3a83abb9060e254a09b33b8c503469419','aecfd9f42146',2.77071614143897724147e+09);
INSERT INTO "sessions" VALUES('bb849667199b248b56c0f826b938c9b7d0cdfa64b4fc246c4c4523054488be1c','a829f288858f',2.77071614358243465433e+09);
CREATE TABLE targets (
	id TEXT NOT NULL, 
	owner_id TEXT, 
	created_at DOUBLE NOT NULL, 
	updated_at DOUBLE NOT NULL, 
	document TEXT NOT NULL, 
	CONSTRAINT pk_targets PRIMARY KEY (id)
);
INSERT INTO "targets" VALUES('9caab47bfe3c',NULL,1.79871614462791633605e+09,1.79871614462791633605e+09,'{"name":"A target","url":"http://127.0.0.1:35995/v1","model":"simulated","header_names":["X-Team"],"key":"gAAAAABrNjrwK9tuuPlncXXEXHz_m5ci766XmGM3F34upRqUxRftZ8Iuow7jOp0X_CSiwDvb8RHm5QGRivA7jF86qcqLn0zXHg==","headers":"gAAAAABrNjrwdUVcZNunpWsM62ioXWEYkaPK8bxppz3_uY6UmNF13z2DuJiuwl0N9dTt4NXZXU0nA1sKjIG3QyihpqptZcSgGtghVDQFyz1_AZLJxNy-u80=","query":"gAAAAABrNjrwbalEDMF5TdHKi92wLX1auWrtSR8BWiPXf3tJAcFCbV79pse4Kr0dcV1373Ii59q51iz5_xcwDkh_VufSYLmBOd4wjoqqShm3DUqZYMqGwB8="}');
CREATE TABLE tests (
	id TEXT NOT NULL, 
	owner_id TEXT, 
	created_at DOUBLE NOT NULL, 
	updated_at DOUBLE NOT NULL, 
	document TEXT NOT NULL, 
	CONSTRAINT pk_tests PRIMARY KEY (id)
);
INSERT INTO "tests" VALUES('551e50691246','a829f288858f',1.79871614472022938726e+09,1.79871614472022938726e+09,'{"name":"Rows","description":"Kept","target":"9caab47bfe3c","options":{"concurrency":2,"requests":2,"max_tokens":3,"slo":["ttft_p95<5s"]},"messages":[],"dataset":"d68eb09ec4ab","trace":null,"webhooks":["4d4672205e89"]}');
INSERT INTO "tests" VALUES('7255d9327ff5','aecfd9f42146',1.798716144755395174e+09,1.798716144755395174e+09,'{"name":"A picture","description":"","target":"9caab47bfe3c","options":{"rate":0.001,"arrival":"constant","requests":2,"max_tokens":2},"messages":[{"role":"user","text":"What is this?","images":[{"upload":"a476ba6cfa33"}]}],"dataset":null,"trace":null,"webhooks":[]}');
CREATE TABLE upload_parts (
	upload_id TEXT NOT NULL, 
	number INTEGER NOT NULL, 
	content BLOB NOT NULL, 
	CONSTRAINT pk_upload_parts PRIMARY KEY (upload_id, number), 
	CONSTRAINT fk_upload_parts_upload_id FOREIGN KEY(upload_id) REFERENCES uploads (id)
);
INSERT INTO "upload_parts" VALUES('d68eb09ec4ab',0,X'7B2270726F6D7074223A2022666972737420726F77227D0A7B2270726F6D7074223A20227A7765697465205A65696C653A20C3A4227D0A');
INSERT INTO "upload_parts" VALUES('a476ba6cfa33',0,X'89504E470D0A1A0A0000000D49484452000000010000000108000000003A7E9B550000000A49444154789C636800000082008177CD72B60000000049454E44AE426082');
CREATE TABLE uploads (
	id TEXT NOT NULL, 
	owner_id TEXT, 
	created_at DOUBLE NOT NULL, 
	updated_at DOUBLE NOT NULL, 
	document TEXT NOT NULL, 
	CONSTRAINT pk_uploads PRIMARY KEY (id)
);
INSERT INTO "uploads" VALUES('d68eb09ec4ab','a829f288858f',1.79871614466990661623e+09,1.79871614466990661623e+09,'{"name":"rows.jsonl","kind":"dataset","bytes":55,"media_type":"application/octet-stream","rows":2,"warnings":[]}');
INSERT INTO "uploads" VALUES('a476ba6cfa33','a829f288858f',1.79871614468995952608e+09,1.79871614468995952608e+09,'{"name":"dot.png","kind":"image","bytes":67,"media_type":"image/png","rows":null,"warnings":[]}');
CREATE TABLE users (
	id TEXT NOT NULL, 
	name TEXT NOT NULL, 
	password_hash TEXT NOT NULL, 
	admin BOOLEAN NOT NULL, 
	disabled BOOLEAN NOT NULL, 
	created_at DOUBLE NOT NULL, 
	CONSTRAINT pk_users PRIMARY KEY (id)
);
INSERT INTO "users" VALUES('aecfd9f42146','root','$argon2id$v=19$m=65536,t=3,p=4$9iZ7GI7ZodZEoY8nRq95EQ$6/jt69BDC9aJd4XTWtszODRnmPCQw60B4mLtMI6A950',1,0,1.79871614002302312854e+09);
INSERT INTO "users" VALUES('a829f288858f','ann','$argon2id$v=19$m=65536,t=3,p=4$4pARKMXJfIL/HdR6aRLIIg$D0IYl/WMGW6Aj3+odwCiWPehudpWeoi3zmTSQmzJK5Y',0,0,1.7987161427607450485e+09);
INSERT INTO "users" VALUES('6d8ce24a0b0c','bob','$argon2id$v=19$m=65536,t=3,p=4$sDw+NbscfZWzwGD3t/+euw$hFcUlwaGUGHC7FZX5l1Ju3vjy0SwIgy4cPqfuSG3cA4',0,1,1.79871614396116638176e+09);
CREATE TABLE webhooks (
	id TEXT NOT NULL, 
	owner_id TEXT, 
	created_at DOUBLE NOT NULL, 
	updated_at DOUBLE NOT NULL, 
	document TEXT NOT NULL, 
	CONSTRAINT pk_webhooks PRIMARY KEY (id)
);
INSERT INTO "webhooks" VALUES('4d4672205e89',NULL,1.79871614463680052752e+09,1.79871614605942082404e+09,'{"name":"A hook","kind":"feishu","host":"127.0.0.1","sealed_url":"gAAAAABrNjrwgOsHD0M-Ufttsd21BOiZk0rRRp_8yTh52EBIG4mmJ3q4H2pBDYlDRocZoPoRIKyr2t4txhCFOaLMGKf4xrr-vjcT4LpiuYiI0s0nRyv272fxtZlG4-vYncwyBr_vXNN6","sealed_secret":"gAAAAABrNjrwGHR8kpS6qrTY0WeVfgPU1cHJYufCWGr6NgnD4rnh3zxhJ28ro29H-jRXFCWPfz4fq_52BmukPkdnEJu8qCs_oQ==","last_delivery":{"at":1798716146.0572288,"error":"It answered 404: {\"error\":{\"message\":\"There is no /************ here. The routes are /v1/chat/completions, /v1/completions, /v1/embeddings, /v1/responses, /v1/messages, /v1/models, /health, /stats.\",\"type\":\"invalid_request_error\",\"param\":null,\"code\":null}}"}}');
CREATE INDEX runs_by_status ON runs (status, created_at, id);
CREATE INDEX runs_by_age ON runs (created_at, id);
CREATE UNIQUE INDEX users_by_name ON users (name);
CREATE INDEX requests_in_order ON requests (run_id, level, start_s);
COMMIT;
