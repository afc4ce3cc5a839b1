{{/* Each pool's full settings by its name, as JSON. */}}
{{- define "weft.pools" -}}
{{- $pools := dict -}}
{{- range $name, $own := .Values.pools | default (dict "default" dict) -}}
  {{- $pool := mergeOverwrite (deepCopy $.Values.worker) (deepCopy $own) -}}
  {{- /* Two volume sources merged would be neither. */ -}}
  {{- if hasKey $own "cache" }}{{ $_ := set $pool "cache" $own.cache }}{{ end -}}
  {{- $_ := set $pools $name $pool -}}
{{- end -}}
{{ toJson $pools }}
{{- end }}

{{/* The models as `weft model apply` reads them. */}}
{{- define "weft.models" -}}
{{- $pools := include "weft.pools" . | fromJson -}}
{{- $members := dict -}}
{{- $names := dict -}}
{{- range $index, $model := .Values.models -}}
  {{- $name := .name | default .model -}}
  {{- if hasKey $names $name }}{{ fail (printf "models[%d].name: %q is there twice" $index $name) }}{{ end -}}
  {{- $_ := set $names $name true -}}
  {{- $pool := .pool | default (eq (len $pools) 1 | ternary (keys $pools | first) "") -}}
  {{- if not (hasKey $pools $pool) -}}
    {{- fail (printf "models[%d].pool: must be one of %s, not %q" $index (keys $pools | sortAlpha | join ", ") $pool) -}}
  {{- end -}}
  {{- $presets := concat (list "chat" "creative" "greedy" "precise") (keys $.Values.router.presets) -}}
  {{- if and .defaultPreset (not (has .defaultPreset $presets)) -}}
    {{- fail (printf "models[%d].defaultPreset: must be one of %s, not %q" $index ($presets | uniq | sortAlpha | join ", ") .defaultPreset) -}}
  {{- end -}}
  {{- if hasPrefix "/" .model -}}
    {{- if not $.Values.modelVolume }}{{ fail (printf "models[%d].model: a folder needs modelVolume" $index) }}{{ end -}}
    {{- if .revision }}{{ fail (printf "models[%d].revision: a folder has no commits" $index) }}{{ end -}}
  {{- end -}}
  {{- $_ := set $members $pool (append (get $members $pool | default list) $model) -}}
{{- end -}}

{{- $declared := list -}}
{{- range $poolName, $models := $members -}}
  {{- $pool := get $pools $poolName -}}
  {{- $workers := $pool.autoscaling.enabled | ternary $pool.autoscaling.maxReplicas $pool.replicas | int -}}
  {{- $left := $workers -}}
  {{- $sharing := 0 -}}
  {{- range $models -}}
    {{- if hasKey . "replicas" }}{{ $left = sub $left .replicas }}{{ else }}{{ $sharing = add1 $sharing }}{{ end -}}
  {{- end -}}
  {{- /* A pool of no workers is taken to be paused. */ -}}
  {{- if and $workers (lt $left $sharing) -}}
    {{- $key := print (include "weft.poolKey" (list $ $poolName)) ($pool.autoscaling.enabled | ternary ".autoscaling.maxReplicas" ".replicas") -}}
    {{- fail (printf "%s: is %d, but a worker holds one model, and the pool's models need %d" $key $workers (add (sub $workers $left) $sharing)) -}}
  {{- end -}}
  {{- range $models -}}
    {{- $replicas := .replicas -}}
    {{- if not (hasKey . "replicas") -}}
      {{- $replicas = div (max $left 0) $sharing -}}
      {{- $left = sub $left $replicas -}}
      {{- $sharing = sub $sharing 1 -}}
    {{- end -}}
    {{- $declared = append $declared (merge (pick . "model" "name" "revision") (dict
      "replicas" (int $replicas)
      "tp" (max $pool.gpus 1)
      "selector" (dict "pool" $poolName)
      "blocked_phrases" (.blockedPhrases | default list)
      "random_weights" (.randomWeights | default false))
      (empty .defaultPreset | ternary dict (dict "default_preset" .defaultPreset))) -}}
  {{- end -}}
{{- end -}}
{{ toPrettyJson $declared }}
{{- end }}

{{/* Where the values of a pool are. It takes a list of the root context and the pool's name. */}}
{{- define "weft.poolKey" -}}
{{ if (first .).Values.pools }}pools.{{ last . }}{{ else }}worker{{ end }}
{{- end }}
