package sqlscan

const MaxTokens, MaxTags, MaxTagValue = maxTokens, maxTags, maxTagValue
